/* An example module whose data type, Tally, holds the count and sum of some numbers. It runs in ternkv and in Redis.
 *
 *   cc -shared -fPIC -pthread -o tally.so examples/module/tally.c
 *   ternkv --loadmodule ./tally.so
 *
 *   TALLY.ADD key number             Adds a number, and returns the count.
 *   TALLY.GET key                    Returns the count and the sum.
 *   TALLY.LATER key number delay_ms  Adds a number when a timer fires.
 *   TALLY.MEAN key                   Blocks the client while a thread computes the mean.
 */

#include <pthread.h>

#include "module_api.h"

#define WRONG_TYPE_ERROR "WRONGTYPE Operation against a key holding the wrong kind of value"

typedef struct {
    long long count;
    double sum;
} Tally;

/* The arguments of a timer callback or a thread. Its strings outlive the command, so they have no owning context. */
typedef struct {
    String *key, *number;
    BlockedClient *client;
} Task;

static Type *tally_type;
/* Global module state, saved in each RDB file as auxiliary data. */
static long long addition_count;

/* Returns the new count, or 0 if the key has another type. */
static long long add_number(Ctx *ctx, String *key_name, String *number_string) {
    Key *key = RedisModule_OpenKey(ctx, key_name, READ | WRITE);
    if (RedisModule_KeyType(key) == EMPTY_KEY) {
        RedisModule_ModuleTypeSetValue(key, tally_type, RedisModule_Calloc(1, sizeof(Tally)));
    } else if (RedisModule_ModuleTypeGetType(key) != tally_type) {
        return 0;
    }
    Tally *tally = RedisModule_ModuleTypeGetValue(key);
    double number = 0;
    RedisModule_StringToDouble(number_string, &number);
    tally->sum += number;
    addition_count++;
    RedisModule_Replicate(ctx, "TALLY.ADD", "ss", key_name, number_string);
    return ++tally->count;
}

/* Returns NULL, after replying to the client, if the key is missing or has another type. */
static Tally *lookup_tally_or_reply(Ctx *ctx, String *key_name) {
    Key *key = RedisModule_OpenKey(ctx, key_name, READ);
    Tally *tally = RedisModule_ModuleTypeGetType(key) == tally_type ? RedisModule_ModuleTypeGetValue(key) : NULL;
    if (!key) RedisModule_ReplyWithNull(ctx);
    if (key && !tally) RedisModule_ReplyWithError(ctx, WRONG_TYPE_ERROR);
    RedisModule_CloseKey(key);
    return tally;
}

static int add_command(Ctx *ctx, String **argv, int argc) {
    double number;
    RedisModule_AutoMemory(ctx);
    if (argc != 3) return RedisModule_WrongArity(ctx);
    if (RedisModule_StringToDouble(argv[2], &number) != OK) return RedisModule_ReplyWithError(ctx, "ERR not a number");
    long long count = add_number(ctx, argv[1], argv[2]);
    return count ? RedisModule_ReplyWithLongLong(ctx, count) : RedisModule_ReplyWithError(ctx, WRONG_TYPE_ERROR);
}

static int get_command(Ctx *ctx, String **argv, int argc) {
    if (argc != 2) return RedisModule_WrongArity(ctx);
    Tally *tally = lookup_tally_or_reply(ctx, argv[1]);
    if (!tally) return OK;
    RedisModule_ReplyWithMap(ctx, 2);
    RedisModule_ReplyWithCString(ctx, "count");
    RedisModule_ReplyWithLongLong(ctx, tally->count);
    RedisModule_ReplyWithCString(ctx, "sum");
    return RedisModule_ReplyWithDouble(ctx, tally->sum);
}

static void on_timer(Ctx *ctx, void *data) {
    Task *task = data;
    RedisModule_AutoMemory(ctx);
    add_number(ctx, task->key, task->number);
    RedisModule_FreeString(NULL, task->key);
    RedisModule_FreeString(NULL, task->number);
    RedisModule_Free(task);
}

static int later_command(Ctx *ctx, String **argv, int argc) {
    double number;
    long long delay_ms;
    if (argc != 4) return RedisModule_WrongArity(ctx);
    if (RedisModule_StringToDouble(argv[2], &number) != OK || RedisModule_StringToLongLong(argv[3], &delay_ms) != OK) {
        return RedisModule_ReplyWithError(ctx, "ERR not a number");
    }
    Task *task = RedisModule_Calloc(1, sizeof *task);
    task->key = RedisModule_CreateStringFromString(NULL, argv[1]);
    task->number = RedisModule_CreateStringFromString(NULL, argv[2]);
    RedisModule_CreateTimer(ctx, delay_ms, on_timer, task);
    return RedisModule_ReplyWithCString(ctx, "scheduled");
}

/* A thread may access keys only while it holds the global lock. Replying does not require the lock. */
static void *compute_mean(void *data) {
    Task *task = data;
    BlockedClient *client = task->client;
    Ctx *ctx = RedisModule_GetThreadSafeContext(client);
    RedisModule_ThreadSafeContextLock(ctx);
    Tally *tally = lookup_tally_or_reply(ctx, task->key);
    if (tally) RedisModule_ReplyWithDouble(ctx, tally->sum / tally->count);
    RedisModule_FreeString(NULL, task->key);
    RedisModule_Free(task);
    RedisModule_ThreadSafeContextUnlock(ctx);
    RedisModule_FreeThreadSafeContext(ctx);
    RedisModule_UnblockClient(client, NULL);
    return NULL;
}

static int mean_command(Ctx *ctx, String **argv, int argc) {
    pthread_t thread;
    if (argc != 2) return RedisModule_WrongArity(ctx);
    Task *task = RedisModule_Calloc(1, sizeof *task);
    task->key = RedisModule_CreateStringFromString(NULL, argv[1]);
    task->client = RedisModule_BlockClient(ctx, NULL, NULL, NULL, 0);
    if (pthread_create(&thread, NULL, compute_mean, task) == 0) return pthread_detach(thread);
    RedisModule_UnblockClient(task->client, NULL);
    RedisModule_FreeString(NULL, task->key);
    RedisModule_Free(task);
    return RedisModule_ReplyWithError(ctx, "ERR cannot start a thread");
}

static void save_tally(IO *io, void *value) {
    Tally *tally = value;
    RedisModule_SaveSigned(io, tally->count);
    RedisModule_SaveDouble(io, tally->sum);
}

static void *load_tally(IO *io, int encoding_version) {
    if (encoding_version != 0) return NULL;
    Tally *tally = RedisModule_Calloc(1, sizeof *tally);
    tally->count = RedisModule_LoadSigned(io);
    tally->sum = RedisModule_LoadDouble(io);
    return tally;
}

static size_t get_memory_usage(const void *value) { return sizeof(Tally); }

static void save_aux_data(IO *io, int when) { RedisModule_SaveSigned(io, addition_count); }

static int load_aux_data(IO *io, int encoding_version, int when) {
    addition_count = RedisModule_LoadSigned(io);
    return OK;
}

static void write_info_section(InfoCtx *info, int for_crash_report) {
    RedisModule_InfoAddSection(info, "");
    RedisModule_InfoAddFieldLongLong(info, "additions", addition_count);
}

int RedisModule_OnLoad(Ctx *ctx, String **argv, int argc) {
    if (init_module(ctx, "tally", 1) != OK) return ERR;
    TypeMethods methods = {
        .version = 2,
        .rdb_load = load_tally,
        .rdb_save = save_tally,
        .mem_usage = get_memory_usage,
        .free = RedisModule_Free,
        .aux_load = load_aux_data,
        .aux_save = save_aux_data,
        .aux_save_triggers = 1,
    };
    tally_type = RedisModule_CreateDataType(ctx, "tally-sum", 0, &methods);
    return !tally_type || RedisModule_RegisterInfoFunc(ctx, write_info_section) ||
           RedisModule_CreateCommand(ctx, "tally.add", add_command, "write deny-oom fast", 1, 1, 1) ||
           RedisModule_CreateCommand(ctx, "tally.get", get_command, "readonly fast", 1, 1, 1) ||
           RedisModule_CreateCommand(ctx, "tally.later", later_command, "write deny-oom", 1, 1, 1) ||
           RedisModule_CreateCommand(ctx, "tally.mean", mean_command, "readonly blocking", 1, 1, 1);
}
