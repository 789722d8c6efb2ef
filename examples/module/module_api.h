/* The subset of the module API that tally.c uses, so that the example builds without Redis's redismodule.h. Modules
 * built with that header work too. To declare more functions, define EXTRA_API_FUNCTIONS before including this file. */

#include <stddef.h>
#include <stdint.h>

typedef struct Ctx Ctx;
typedef struct String String;
typedef struct Key Key;
typedef struct Type Type;
typedef struct IO IO;
typedef struct InfoCtx InfoCtx;
typedef struct BlockedClient BlockedClient;

enum { OK, ERR };
enum { READ = 1, WRITE = 2 };
enum { EMPTY_KEY };

typedef int (*CommandFunc)(Ctx *ctx, String **argv, int argc);

/* Version 2 of Redis's RedisModuleTypeMethods. */
typedef struct {
    uint64_t version;
    void *(*rdb_load)(IO *io, int encoding_version);
    void (*rdb_save)(IO *io, void *value);
    void *aof_rewrite;
    size_t (*mem_usage)(const void *value);
    void *digest;
    void (*free)(void *value);
    int (*aux_load)(IO *io, int encoding_version, int when);
    void (*aux_save)(IO *io, int when);
    int aux_save_triggers;
} TypeMethods;

#ifndef EXTRA_API_FUNCTIONS
#define EXTRA_API_FUNCTIONS(X)
#endif

#define API_FUNCTIONS(X)                                                                  \
    X(void, SetModuleAttribs, Ctx *, const char *, int, int)                              \
    X(void *, Calloc, size_t, size_t)                                                     \
    X(void, Free, void *)                                                                 \
    X(void, AutoMemory, Ctx *)                                                            \
    X(int, CreateCommand, Ctx *, const char *, CommandFunc, const char *, int, int, int)  \
    X(int, WrongArity, Ctx *)                                                             \
    X(int, ReplyWithError, Ctx *, const char *)                                           \
    X(int, ReplyWithNull, Ctx *)                                                          \
    X(int, ReplyWithLongLong, Ctx *, long long)                                           \
    X(int, ReplyWithDouble, Ctx *, double)                                                \
    X(int, ReplyWithCString, Ctx *, const char *)                                         \
    X(int, ReplyWithMap, Ctx *, long)                                                     \
    X(int, StringToDouble, const String *, double *)                                      \
    X(int, StringToLongLong, const String *, long long *)                                 \
    X(String *, CreateStringFromString, Ctx *, const String *)                            \
    X(void, FreeString, Ctx *, String *)                                                  \
    X(Key *, OpenKey, Ctx *, String *, int)                                               \
    X(void, CloseKey, Key *)                                                              \
    X(int, KeyType, Key *)                                                                \
    X(int, Replicate, Ctx *, const char *, const char *, ...)                             \
    X(Type *, CreateDataType, Ctx *, const char *, int, TypeMethods *)                    \
    X(Type *, ModuleTypeGetType, Key *)                                                   \
    X(void *, ModuleTypeGetValue, Key *)                                                  \
    X(int, ModuleTypeSetValue, Key *, Type *, void *)                                     \
    X(void, SaveSigned, IO *, int64_t)                                                    \
    X(int64_t, LoadSigned, IO *)                                                          \
    X(void, SaveDouble, IO *, double)                                                     \
    X(double, LoadDouble, IO *)                                                           \
    X(uint64_t, CreateTimer, Ctx *, long long, void (*)(Ctx *, void *), void *)           \
    X(BlockedClient *, BlockClient, Ctx *, CommandFunc, CommandFunc, void (*)(Ctx *, void *), long long) \
    X(int, UnblockClient, BlockedClient *, void *)                                        \
    X(Ctx *, GetThreadSafeContext, BlockedClient *)                                       \
    X(void, FreeThreadSafeContext, Ctx *)                                                 \
    X(void, ThreadSafeContextLock, Ctx *)                                                 \
    X(void, ThreadSafeContextUnlock, Ctx *)                                               \
    X(int, RegisterInfoFunc, Ctx *, void (*)(InfoCtx *, int))                             \
    X(int, InfoAddSection, InfoCtx *, const char *)                                       \
    X(int, InfoAddFieldLongLong, InfoCtx *, const char *, long long)                      \
    EXTRA_API_FUNCTIONS(X)

#define DECLARE_FUNCTION(return_type, name, ...) static return_type (*RedisModule_##name)(__VA_ARGS__);
API_FUNCTIONS(DECLARE_FUNCTION)

/* The first field of a context is a pointer to RedisModule_GetApi, which resolves the other functions by name. */
static int get_api(Ctx *ctx, const char *name, void *function_out) {
    return (*(int (**)(const char *, void *))ctx)(name, function_out);
}

static int init_module(Ctx *ctx, const char *module_name, int version) {
#define RESOLVE_FUNCTION(return_type, name, ...) \
    if (get_api(ctx, "RedisModule_" #name, &RedisModule_##name) != OK) return ERR;
    API_FUNCTIONS(RESOLVE_FUNCTION)
    RedisModule_SetModuleAttribs(ctx, module_name, version, 1);
    return OK;
}
