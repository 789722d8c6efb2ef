/* A test module for the stream, ACL and defragmentation functions of the module API. A failed call replies with
 * `ERRNO number`. */

#include <errno.h>
#include <string.h>

typedef struct { unsigned long long ms, seq; } StreamId;
typedef struct User User;
typedef struct Reply Reply;
typedef struct DefragCtx DefragCtx;

#define EXTRA_API_FUNCTIONS(X) \
    X(const char *, StringPtrLen, const String *, size_t *) \
    X(String *, CreateString, Ctx *, const char *, size_t) \
    X(void, RetainString, Ctx *, String *) \
    X(int, ReplyWithString, Ctx *, String *) \
    X(int, ReplyWithArray, Ctx *, long) \
    X(void, ReplySetArrayLength, Ctx *, long) \
    X(int, ReplyWithErrorFormat, Ctx *, const char *, ...) \
    X(Reply *, Call, Ctx *, const char *, const char *, ...) \
    X(int, ReplyWithCallReply, Ctx *, Reply *) \
    X(void *, GetCommand, Ctx *, const char *) \
    X(int, SetCommandACLCategories, void *, const char *) \
    X(int, StreamIteratorStart, Key *, int, StreamId *, StreamId *) \
    X(int, StreamIteratorStop, Key *) \
    X(int, StreamIteratorNextID, Key *, StreamId *, long *) \
    X(int, StreamIteratorNextField, Key *, String **, String **) \
    X(int, StreamIteratorDelete, Key *) \
    X(long long, StreamTrimByLength, Key *, int, long long) \
    X(long long, StreamTrimByID, Key *, int, StreamId *) \
    X(User *, GetModuleUserFromUserName, String *) \
    X(int, FreeModuleUser, User *) \
    X(void, SetContextUser, Ctx *, User *) \
    X(int, ACLCheckKeyPermissions, User *, String *, int) \
    X(int, AddACLCategory, Ctx *, const char *) \
    X(int, RegisterDefragFunc, Ctx *, void (*)(DefragCtx *)) \
    X(int, RegisterDefragCallbacks, Ctx *, void (*)(DefragCtx *), void (*)(DefragCtx *)) \
    X(void *, DefragAlloc, DefragCtx *, void *) \
    X(String *, DefragRedisModuleString, DefragCtx *, String *) \
    X(int, DefragShouldStop, DefragCtx *) \
    X(int, DefragCursorSet, DefragCtx *, unsigned long) \
    X(int, DefragCursorGet, DefragCtx *, unsigned long *)

#include "../../../examples/module/module_api.h"

#define COMMAND(name) static int name(Ctx *ctx, String **argv, int argc)
#define C_STRING(string) RedisModule_StringPtrLen(string, NULL)

/* Version 3 of Redis's RedisModuleTypeMethods. */
typedef struct {
    TypeMethods base;
    void *free_effort, *unlink, *copy;
    int (*defrag)(DefragCtx *ctx, String *key, void **value);
} DefragTypeMethods;

enum { STEPS_PER_VALUE = 3, TEXT_BYTES = 32 };

static Type *text_type;
static String *unique_string, *shared_string;
/* The events of the first defrag pass, one letter each. */
static char defrag_log[64];

static long long parse_integer(String *text) {
    long long value = 0;
    RedisModule_StringToLongLong(text, &value);
    return value;
}

static int reply_with_errno(Ctx *ctx) {
    return RedisModule_ReplyWithErrorFormat(ctx, "ERRNO %d", errno);
}

/* INSPECTOR.RANGE key mode flags start-ms end-ms deleted-ms: returns the timestamp, field count, field names and values
 * of each entry, and deletes the entry at `deleted-ms`. A negative bound is passed as NULL. */
COMMAND(range_command) {
    RedisModule_AutoMemory(ctx);
    Key *key = RedisModule_OpenKey(ctx, argv[1], parse_integer(argv[2]));
    long long start_ms = parse_integer(argv[4]), end_ms = parse_integer(argv[5]);
    StreamId start_id = {start_ms, 0}, end_id = {end_ms, 0}, id;
    if (RedisModule_StreamIteratorStart(key, parse_integer(argv[3]), start_ms < 0 ? NULL : &start_id,
                                        end_ms < 0 ? NULL : &end_id)) return reply_with_errno(ctx);
    long field_count, reply_count = 0;
    RedisModule_ReplyWithArray(ctx, -1);
    for (; RedisModule_StreamIteratorNextID(key, &id, &field_count) == OK; reply_count += 2) {
        RedisModule_ReplyWithLongLong(ctx, id.ms);
        RedisModule_ReplyWithLongLong(ctx, field_count);
        for (String *name, *value; RedisModule_StreamIteratorNextField(key, &name, &value) == OK; reply_count += 2) {
            RedisModule_ReplyWithString(ctx, name);
            RedisModule_ReplyWithString(ctx, value);
        }
        if (id.ms == parse_integer(argv[6]) && RedisModule_StreamIteratorDelete(key)) {
            reply_with_errno(ctx);
            reply_count++;
        }
    }
    /* Only the first call finds an iterator. */
    if (RedisModule_StreamIteratorStop(key) != OK || RedisModule_StreamIteratorStop(key) == OK) reply_count = 0;
    RedisModule_ReplySetArrayLength(ctx, reply_count);
    return OK;
}

/* INSPECTOR.TRIM key flags <MAXLEN | MINID> number */
COMMAND(trim_command) {
    RedisModule_AutoMemory(ctx);
    Key *key = RedisModule_OpenKey(ctx, argv[1], WRITE);
    long long flags = parse_integer(argv[2]), number = parse_integer(argv[4]);
    long long removed_count = strcmp(C_STRING(argv[3]), "MINID")
                                  ? RedisModule_StreamTrimByLength(key, flags, number)
                                  : RedisModule_StreamTrimByID(key, flags, &(StreamId){number, 0});
    return removed_count < 0 ? reply_with_errno(ctx) : RedisModule_ReplyWithLongLong(ctx, removed_count);
}

/* INSPECTOR.CHECK user key flags: replies 1 if the user may access the key, and nil for an unknown user. */
COMMAND(check_command) {
    User *user = RedisModule_GetModuleUserFromUserName(argv[1]);
    if (!user) return RedisModule_ReplyWithNull(ctx);
    if (RedisModule_ACLCheckKeyPermissions(user, argv[2], parse_integer(argv[3]))) reply_with_errno(ctx);
    else RedisModule_ReplyWithLongLong(ctx, 1);
    return RedisModule_FreeModuleUser(user);
}

/* INSPECTOR.GET user key: calls GET with the permissions of the user, and then with those of the caller. */
COMMAND(get_command) {
    RedisModule_AutoMemory(ctx);
    User *users[] = {RedisModule_GetModuleUserFromUserName(argv[1]), NULL};
    RedisModule_ReplyWithArray(ctx, 2);
    for (int index = 0; index < 2; index++) {
        RedisModule_SetContextUser(ctx, users[index]);
        Reply *reply = RedisModule_Call(ctx, "GET", "Cs", argv[2]);
        if (reply) RedisModule_ReplyWithCallReply(ctx, reply);
        else reply_with_errno(ctx);
    }
    return RedisModule_FreeModuleUser(users[0]);
}

/* INSPECTOR.TEXT key: returns the module value, after creating it with the key's name as its text. */
COMMAND(text_command) {
    RedisModule_AutoMemory(ctx);
    Key *key = RedisModule_OpenKey(ctx, argv[1], WRITE);
    if (RedisModule_KeyType(key) == EMPTY_KEY) {
        char *text = RedisModule_Calloc(TEXT_BYTES, 1);
        RedisModule_ModuleTypeSetValue(key, text_type, strncpy(text, C_STRING(argv[1]), TEXT_BYTES - 1));
    }
    return RedisModule_ReplyWithCString(ctx, RedisModule_ModuleTypeGetValue(key));
}

/* INSPECTOR.LOG: returns the defrag log and the string that a pass moves. */
COMMAND(log_command) {
    RedisModule_ReplyWithArray(ctx, 2);
    RedisModule_ReplyWithCString(ctx, defrag_log);
    return RedisModule_ReplyWithString(ctx, unique_string);
}

static void record_event(char event) {
    if (!strchr(defrag_log, 'E')) defrag_log[strlen(defrag_log)] = event;
}

/* Moves the value in each of several steps, and logs the cursor of each. The first step repeats cursor 0 once. */
static int defrag_text(DefragCtx *ctx, String *key, void **value) {
    static int has_repeated;
    unsigned long cursor = 9;
    RedisModule_DefragCursorGet(ctx, &cursor);
    void *new_value = RedisModule_DefragAlloc(ctx, *value);
    record_event(new_value && !strcmp(new_value, C_STRING(key)) ? '0' + cursor : '?');
    if (new_value) *value = new_value;
    while (!RedisModule_DefragShouldStop(ctx)) continue;
    if (has_repeated++) cursor++;
    RedisModule_DefragCursorSet(ctx, cursor);
    return cursor < STEPS_PER_VALUE;
}

static void defrag_globals(DefragCtx *ctx) {
    String *new_string = RedisModule_DefragRedisModuleString(ctx, unique_string);
    if (new_string) unique_string = new_string;
    int is_as_expected = new_string && !RedisModule_DefragRedisModuleString(ctx, shared_string) &&
                         RedisModule_DefragCursorSet(ctx, 1) == ERR && !RedisModule_DefragShouldStop(ctx);
    record_event(is_as_expected ? 'G' : '?');
}

static void on_defrag_start(DefragCtx *ctx) { record_event('S'); }
static void on_defrag_end(DefragCtx *ctx) { record_event('E'); }

/* With an argument, the module has no data type, so that it can be unloaded. */
int RedisModule_OnLoad(Ctx *ctx, String **argv, int argc) {
    static const struct {
        const char *name;
        CommandFunc handler;
    } commands[] = {
        {"inspector.range", range_command}, {"inspector.trim", trim_command}, {"inspector.check", check_command},
        {"inspector.get", get_command},     {"inspector.text", text_command}, {"inspector.log", log_command},
    };
    if (init_module(ctx, "inspector", 1) != OK) return ERR;
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++) {
        if (RedisModule_CreateCommand(ctx, commands[i].name, commands[i].handler, "", 0, 0, 0)) return ERR;
    }
    if (RedisModule_AddACLCategory(ctx, "inspection") != OK) return ERR;
    if (RedisModule_AddACLCategory(ctx, "INSPECTION") == OK || errno != EBUSY) return ERR;
    if (RedisModule_AddACLCategory(ctx, "read") == OK || errno != EBUSY) return ERR;
    if (RedisModule_AddACLCategory(ctx, "two words") == OK || errno != EINVAL) return ERR;
    if (RedisModule_SetCommandACLCategories(RedisModule_GetCommand(ctx, "inspector.log"), "inspection read")) return ERR;

    unique_string = RedisModule_CreateString(NULL, "unique", 6);
    shared_string = RedisModule_CreateString(NULL, "shared", 6);
    RedisModule_RetainString(NULL, shared_string);
    RedisModule_RegisterDefragFunc(ctx, defrag_globals);
    RedisModule_RegisterDefragCallbacks(ctx, on_defrag_start, on_defrag_end);
    if (argc > 0) return OK;
    DefragTypeMethods methods = {.base = {.version = 3, .free = RedisModule_Free}, .defrag = defrag_text};
    text_type = RedisModule_CreateDataType(ctx, "inspector", 0, &methods.base);
    return text_type ? OK : ERR;
}
