/* A test module in which each command exercises one part of the module API. With the argument `fail`, it registers one
 * callback of each kind and then fails to load. Callbacks append to an event log, which PROBE.SEEN returns. */

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef struct { unsigned long long id, version; } Event;
typedef struct Reply Reply;

#define EXTRA_API_FUNCTIONS(X) \
    X(const char *, StringPtrLen, const String *, size_t *) \
    X(String *, CreateStringPrintf, Ctx *, const char *, ...) \
    X(void, Log, Ctx *, const char *, const char *, ...) \
    X(int, ReplyWithString, Ctx *, String *) \
    X(int, ReplyWithArray, Ctx *, long) \
    X(void, ReplySetArrayLength, Ctx *, long) \
    X(int, ReplyWithErrorFormat, Ctx *, const char *, ...) \
    X(int, PublishMessage, Ctx *, String *, String *) \
    X(Reply *, Call, Ctx *, const char *, const char *, ...) \
    X(int, CallReplyType, Reply *) \
    X(void, FreeCallReply, Reply *) \
    X(int, ReplyWithCallReply, Ctx *, Reply *) \
    X(void, CallReplyPromiseSetUnblockHandler, Reply *, void (*)(Ctx *, Reply *, void *), void *) \
    X(int, IsKeysPositionRequest, Ctx *) \
    X(void, KeyAtPos, Ctx *, int) \
    X(int, ListPush, Key *, int, String *) \
    X(String *, ListPop, Key *, int) \
    X(int, HashSet, Key *, int, ...) \
    X(int, HashGet, Key *, int, ...) \
    X(int, StringTruncate, Key *, size_t) \
    X(char *, StringDMA, Key *, size_t *, int) \
    X(int, SetExpire, Key *, long long) \
    X(void *, ScanCursorCreate, void) \
    X(void, ScanCursorDestroy, void *) \
    X(int, Scan, Ctx *, void *, void (*)(Ctx *, String *, Key *, void *), void *) \
    X(int, StopTimer, Ctx *, uint64_t, void **) \
    X(int, EventLoopAdd, int, int, void (*)(int, void *, int), void *) \
    X(int, EventLoopDel, int, int) \
    X(int, EventLoopAddOneShot, void (*)(void *), void *) \
    X(BlockedClient *, BlockClientOnKeys, Ctx *, CommandFunc, CommandFunc, void (*)(Ctx *, void *), long long, \
      String **, int, void *) \
    X(String *, GetBlockedClientReadyKey, Ctx *) \
    X(int, StringToLongDouble, const String *, long double *) \
    X(int, ReplyWithLongDouble, Ctx *, long double) \
    X(void, SetDisconnectCallback, BlockedClient *, void (*)(Ctx *, BlockedClient *)) \
    X(int, SubscribeToServerEvent, Ctx *, Event, void (*)(Ctx *, Event, uint64_t, void *)) \
    X(int, SubscribeToKeyspaceEvents, Ctx *, int, int (*)(Ctx *, int, const char *, String *)) \
    X(int, AddPostNotificationJob, Ctx *, void (*)(Ctx *, void *), void *, void *) \
    X(int, RegisterNumericConfig, Ctx *, const char *, long long, unsigned, long long, long long, \
      long long (*)(const char *, void *), int (*)(const char *, long long, void *, String **), void *, void *) \
    X(int, ReplicateVerbatim, Ctx *) \
    X(int, LoadConfigs, Ctx *)

#include "../../../examples/module/module_api.h"

#define COMMAND(name) static int name(Ctx *ctx, String **argv, int argc)
#define C_STRING(string) RedisModule_StringPtrLen(string, NULL)

enum { REPLY_PROMISE = 12, LIST_EVENTS = 1 << 4, EXPIRED_EVENTS = 1 << 8, LOADED_EVENTS = 1 << 12 };
enum { FLUSH_EVENT = 2, CRON_EVENT = 8, FORK_EVENT = 13, LOOP_EVENT = 15 };

static char event_log[4096];
static long long limit, cron_count, sleep_count, wake_count, fired_timer_count;
static BlockedClient *blocked_client;
static uint64_t last_timer_id;

static void record_event(const char *name) {
    snprintf(event_log + strlen(event_log), sizeof event_log - strlen(event_log), "%s ", name);
}

static long long parse_integer(String *text) {
    long long value = 0;
    RedisModule_StringToLongLong(text, &value);
    return value;
}

/* PROBE.SEEN: returns and clears the event log. */
COMMAND(seen_command) {
    RedisModule_ReplyWithCString(ctx, event_log);
    event_log[0] = 0;
    return OK;
}

/* PROBE.HAS function: replies 1 if the server exports the API function. */
COMMAND(has_command) {
    void *function = NULL;
    return RedisModule_ReplyWithLongLong(ctx, get_api(ctx, C_STRING(argv[1]), &function) == OK || function);
}

static void on_promise_resolved(Ctx *ctx, Reply *reply, void *client) {
    Ctx *reply_ctx = RedisModule_GetThreadSafeContext(client);
    RedisModule_ReplyWithCallReply(reply_ctx, reply);
    RedisModule_FreeThreadSafeContext(reply_ctx);
    RedisModule_FreeCallReply(reply);
    RedisModule_UnblockClient(client, NULL);
}

/* PROBE.CALL options command [arg ...] */
COMMAND(call_command) {
    RedisModule_AutoMemory(ctx);
    const char *format = C_STRING(RedisModule_CreateStringPrintf(ctx, "%sv", C_STRING(argv[1])));
    Reply *reply = RedisModule_Call(ctx, C_STRING(argv[2]), format, argv + 3, (size_t)argc - 3);
    if (!reply) return RedisModule_ReplyWithErrorFormat(ctx, "ERRNO %d", errno);
    if (RedisModule_CallReplyType(reply) != REPLY_PROMISE) return RedisModule_ReplyWithCallReply(ctx, reply);
    BlockedClient *client = RedisModule_BlockClient(ctx, 0, 0, 0, 0);
    RedisModule_CallReplyPromiseSetUnblockHandler(reply, on_promise_resolved, client);
    return OK;
}

/* PROBE.MOVE source destination: moves an element between lists. */
COMMAND(move_command) {
    RedisModule_AutoMemory(ctx);
    String *element = RedisModule_ListPop(RedisModule_OpenKey(ctx, argv[1], WRITE), 0);
    if (!element) return RedisModule_ReplyWithNull(ctx);
    RedisModule_ListPush(RedisModule_OpenKey(ctx, argv[argc - 1], WRITE), 1, element);
    return RedisModule_ReplyWithString(ctx, element);
}

/* PROBE.SWAP field value key: sets a field of a hash, and returns the old value. */
COMMAND(swap_command) {
    if (RedisModule_IsKeysPositionRequest(ctx)) return RedisModule_KeyAtPos(ctx, argc - 1), OK;
    RedisModule_AutoMemory(ctx);
    Key *key = RedisModule_OpenKey(ctx, argv[3], READ | WRITE);
    String *old_value;
    if (RedisModule_HashGet(key, 0, argv[1], &old_value, NULL) != OK) {
        return RedisModule_ReplyWithError(ctx, "ERR no hash");
    }
    RedisModule_HashSet(key, 0, argv[1], argv[2], NULL);
    return old_value ? RedisModule_ReplyWithString(ctx, old_value) : RedisModule_ReplyWithNull(ctx);
}

/* PROBE.PUBLISH channel message */
COMMAND(publish_command) {
    return RedisModule_ReplyWithLongLong(ctx, RedisModule_PublishMessage(ctx, argv[1], argv[2]));
}

/* PROBE.FILL key length ttl_ms: fills a string with 'x' through direct memory access, and sets its TTL. */
COMMAND(fill_command) {
    size_t length;
    Key *key = RedisModule_OpenKey(ctx, argv[1], WRITE);
    RedisModule_StringTruncate(key, parse_integer(argv[2]));
    char *bytes = RedisModule_StringDMA(key, &length, WRITE);
    memset(bytes, 'x', length);
    RedisModule_SetExpire(key, parse_integer(argv[3]));
    RedisModule_CloseKey(key);
    return RedisModule_ReplyWithLongLong(ctx, length);
}

static void reply_with_key(Ctx *ctx, String *key_name, Key *key, void *count) {
    RedisModule_ReplyWithString(ctx, key_name);
    ++*(long *)count;
}

/* PROBE.KEYS: returns all keys, using the scan API. */
COMMAND(keys_command) {
    long count = 0;
    void *cursor = RedisModule_ScanCursorCreate();
    RedisModule_ReplyWithArray(ctx, -1);
    while (RedisModule_Scan(ctx, cursor, reply_with_key, &count)) {}
    RedisModule_ReplySetArrayLength(ctx, count);
    RedisModule_ScanCursorDestroy(cursor);
    return OK;
}

static void on_timer(Ctx *ctx, void *data) { fired_timer_count++; }

/* PROBE.TIMERS count delay_ms */
COMMAND(timers_command) {
    for (long long remaining = parse_integer(argv[1]); remaining > 0; remaining--) {
        last_timer_id = RedisModule_CreateTimer(ctx, parse_integer(argv[2]), on_timer, NULL);
    }
    return RedisModule_ReplyWithNull(ctx);
}

/* PROBE.STOP: stops the most recently created timer, and replies 1 if it was pending. */
COMMAND(stop_command) {
    return RedisModule_ReplyWithLongLong(ctx, RedisModule_StopTimer(ctx, last_timer_id, NULL) == OK);
}

static void on_one_shot(void *event_name) { record_event(event_name); }

static void read_pipe(int fd, void *data, int mask) {
    char buffer[16] = {0};
    if (read(fd, buffer, sizeof buffer - 1) > 0) return record_event(buffer);
    RedisModule_EventLoopDel(fd, READ);
    close(fd);
    RedisModule_EventLoopAddOneShot(on_one_shot, "closed");
}

/* PROBE.PIPE: registers a pipe with the event loop, writes to it and closes it. */
COMMAND(pipe_command) {
    int pipe_fds[2];
    if (pipe(pipe_fds) || RedisModule_EventLoopAdd(pipe_fds[0], READ, read_pipe, NULL) != OK) {
        return RedisModule_WrongArity(ctx);
    }
    RedisModule_ReplyWithLongLong(ctx, write(pipe_fds[1], "piped", 5));
    return close(pipe_fds[1]);
}

COMMAND(on_reply) { return RedisModule_ReplyWithString(ctx, argv[0]); }
COMMAND(on_timeout) { return RedisModule_ReplyWithError(ctx, "TIMEOUT"); }
static void on_disconnect(Ctx *ctx, BlockedClient *client) { record_event("left"); }
static void free_private_data(Ctx *ctx, void *event_name) { record_event(event_name); }

/* PROBE.HOLD timeout_ms: blocks the client until PROBE.RELEASE. */
COMMAND(hold_command) {
    blocked_client = RedisModule_BlockClient(ctx, on_reply, on_timeout, free_private_data, parse_integer(argv[1]));
    RedisModule_SetDisconnectCallback(blocked_client, on_disconnect);
    return OK;
}

COMMAND(release_command) {
    return RedisModule_ReplyWithLongLong(ctx, RedisModule_UnblockClient(blocked_client, "freed"));
}

COMMAND(on_key_ready) {
    RedisModule_AutoMemory(ctx);
    Key *key = RedisModule_OpenKey(ctx, RedisModule_GetBlockedClientReadyKey(ctx), WRITE);
    String *element = RedisModule_ListPop(key, 0);
    return element ? RedisModule_ReplicateVerbatim(ctx), RedisModule_ReplyWithString(ctx, element) : ERR;
}

/* PROBE.AWAIT timeout_ms key [key ...]: blocks until one of the keys holds a list, and pops from that list. */
COMMAND(await_command) {
    /* When the command is replayed, the element already exists, so the client must not block. */
    RedisModule_AutoMemory(ctx);
    String *element = RedisModule_ListPop(RedisModule_OpenKey(ctx, argv[argc - 1], WRITE), 0);
    if (element) return RedisModule_ReplyWithString(ctx, element);
    RedisModule_BlockClientOnKeys(ctx, on_key_ready, on_timeout, free_private_data, parse_integer(argv[1]),
                                  argv + 2, argc - 2, "freed");
    return OK;
}

/* PROBE.HALVE number: divides by 2 as a long double. */
COMMAND(halve_command) {
    long double value;
    if (RedisModule_StringToLongDouble(argv[1], &value) != OK) return RedisModule_ReplyWithNull(ctx);
    return RedisModule_ReplyWithLongDouble(ctx, value / 2);
}

static void *increment_keys(void *unused) {
    Ctx *ctx = RedisModule_GetThreadSafeContext(NULL);
    for (int i = 0; i < 250; i++) {
        RedisModule_ThreadSafeContextLock(ctx);
        RedisModule_FreeCallReply(RedisModule_Call(ctx, "INCR", "!c", "a"));
        RedisModule_FreeCallReply(RedisModule_Call(ctx, "INCRBY", "!cl", "b", 1LL));
        RedisModule_ThreadSafeContextUnlock(ctx);
    }
    RedisModule_FreeThreadSafeContext(ctx);
    return NULL;
}

/* PROBE.THREAD: starts a thread that repeatedly increments the keys `a` and `b` under the global lock. */
COMMAND(thread_command) {
    pthread_t thread;
    int failed = pthread_create(&thread, NULL, increment_keys, NULL) || pthread_detach(thread);
    return RedisModule_ReplyWithLongLong(ctx, failed);
}

static void increment_event_count(Ctx *ctx, void *data) {
    RedisModule_FreeCallReply(RedisModule_Call(ctx, "INCR", "!c", "events"));
}

static int on_keyspace_event(Ctx *ctx, int type, const char *event, String *key) {
    record_event(event);
    return RedisModule_AddPostNotificationJob(ctx, increment_event_count, NULL, NULL);
}

static void on_server_event(Ctx *ctx, Event event, uint64_t subevent, void *data) {
    if (event.id == FLUSH_EVENT) record_event(subevent ? "flushed" : "flushing");
    if (event.id == CRON_EVENT) cron_count++;
    if (event.id == LOOP_EVENT) subevent ? wake_count++ : sleep_count++;
}

/* PROBE.LISTEN: subscribes to keyspace events, and replies with the status of subscribing to the fork event. */
COMMAND(listen_command) {
    RedisModule_SubscribeToKeyspaceEvents(ctx, LIST_EVENTS | EXPIRED_EVENTS | LOADED_EVENTS, on_keyspace_event);
    int status = RedisModule_SubscribeToServerEvent(ctx, (Event){FORK_EVENT, 1}, on_server_event);
    return RedisModule_ReplyWithLongLong(ctx, status);
}

static void write_info_section(InfoCtx *info, int for_crash_report) {
    RedisModule_InfoAddSection(info, "counts");
    RedisModule_InfoAddFieldLongLong(info, "crons", cron_count);
    RedisModule_InfoAddFieldLongLong(info, "sleeps", sleep_count);
    RedisModule_InfoAddFieldLongLong(info, "wakes", wake_count);
    RedisModule_InfoAddFieldLongLong(info, "fired", fired_timer_count);
}

static long long get_limit(const char *name, void *data) { return limit; }

static int set_limit(const char *name, long long value, void *data, String **error) {
    if (value != 13) return limit = value, OK;
    *error = RedisModule_CreateStringPrintf(NULL, "%lld is unlucky", value);
    return ERR;
}

int RedisModule_OnLoad(Ctx *ctx, String **argv, int argc) {
    static const struct {
        const char *name;
        CommandFunc handler;
        const char *flags;
        int first_key, last_key;
    } commands[] = {
        {"probe.seen", seen_command, ""},
        {"probe.has", has_command, ""},
        {"probe.call", call_command, ""},
        {"probe.move", move_command, "write", 1, 2},
        {"probe.swap", swap_command, "write getkeys-api"},
        {"probe.fill", fill_command, "write deny-oom", 1, 1},
        {"probe.keys", keys_command, "readonly"},
        {"probe.timers", timers_command, ""},
        {"probe.stop", stop_command, ""},
        {"probe.pipe", pipe_command, ""},
        {"probe.hold", hold_command, ""},
        {"probe.release", release_command, ""},
        {"probe.thread", thread_command, ""},
        {"probe.listen", listen_command, ""},
        {"probe.await", await_command, ""},
        {"probe.halve", halve_command, ""},
        {"probe.publish", publish_command, ""},
    };
    if (init_module(ctx, "probe", 7) != OK) return ERR;
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++) {
        if (RedisModule_CreateCommand(ctx, commands[i].name, commands[i].handler, commands[i].flags,
                                      commands[i].first_key, commands[i].last_key, 1)) return ERR;
    }
    RedisModule_RegisterInfoFunc(ctx, write_info_section);
    RedisModule_SubscribeToServerEvent(ctx, (Event){FLUSH_EVENT, 1}, on_server_event);
    RedisModule_SubscribeToServerEvent(ctx, (Event){CRON_EVENT, 1}, on_server_event);
    RedisModule_SubscribeToServerEvent(ctx, (Event){LOOP_EVENT, 1}, on_server_event);
    RedisModule_RegisterNumericConfig(ctx, "limit", 10, 0, 0, 100, get_limit, set_limit, NULL, NULL);
    if (argc == 0 || strcmp(C_STRING(argv[0]), "fail")) return RedisModule_LoadConfigs(ctx);
    RedisModule_CreateTimer(ctx, 0, on_timer, NULL);
    RedisModule_SubscribeToKeyspaceEvents(ctx, LIST_EVENTS, on_keyspace_event);
    pipe_command(ctx, argv, argc);
    RedisModule_Log(ctx, "warning", "failing with %d %s", argc, "argument\n");
    return ERR;
}
