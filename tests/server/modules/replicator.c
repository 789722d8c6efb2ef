/* A module whose commands replicate without the `write` flag. */

#define EXTRA_API_FUNCTIONS(X) \
    X(const char *, StringPtrLen, const String *, size_t *) \
    X(int, ReplicateVerbatim, Ctx *)

#include "../../../examples/module/module_api.h"

static long long call_count;

/* REPLICATOR.BUMP: increments the counter, on this server and on replicas and AOF replay. */
static int increment_count(Ctx *ctx, String **argv, int argc) {
    RedisModule_ReplicateVerbatim(ctx);
    return RedisModule_ReplyWithLongLong(ctx, ++call_count);
}

static int get_count(Ctx *ctx, String **argv, int argc) { return RedisModule_ReplyWithLongLong(ctx, call_count); }

/* REPLICATOR.EMIT command [arg ...]: replicates the command without running it, and replies 1 if that is allowed. */
static int emit_command(Ctx *ctx, String **argv, int argc) {
    int status = RedisModule_Replicate(ctx, RedisModule_StringPtrLen(argv[1], NULL), "v", argv + 2, (size_t)argc - 2);
    return RedisModule_ReplyWithLongLong(ctx, status == OK);
}

int RedisModule_OnLoad(Ctx *ctx, String **argv, int argc) {
    return init_module(ctx, "replicator", 1) ||
           RedisModule_CreateCommand(ctx, "replicator.bump", increment_count, "admin", 0, 0, 0) ||
           RedisModule_CreateCommand(ctx, "replicator.count", get_count, "readonly", 0, 0, 0) ||
           RedisModule_CreateCommand(ctx, "replicator.emit", emit_command, "", 0, 0, 0);
}
