/* Makes Lua hash every byte of a string. lua.h includes this file as LUA_USER_H.
 *
 * Lua 5.1 samples at most 32 bytes, at intervals of `step`. Keys or JSON records that differ only in unsampled bytes
 * collide in one bucket of the string table, so interning n of them takes O(n^2) time.
 *
 * `step` occurs three times in lstring.c: in its declaration, in the loop condition and in the loop decrement. The
 * macros below expand each occurrence differently, so Lua's source needs no patch. */

#ifdef lstring_c

#include <stdint.h>
#include <string.h>

/* Up to this length, Lua's own loop hashes every byte, as in Redis, so `pairs` yields keys in the same order. */
#define MAX_SHORT_STRING_LENGTH 64

static inline uint64_t mix_word(uint64_t state, const char *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    state = (state ^ word) * 0x9e3779b97f4a7c15u;
    return state ^ state >> 32;
}

static inline unsigned int hash_long_string(const char *bytes, size_t len) {
    uint64_t state = len;
    for (size_t offset = 0; offset + 8 < len; offset += 8) {
        state = mix_word(state, bytes + offset);
    }
    return mix_word(state, bytes + len - 8) * 0x9e3779b97f4a7c15u >> 32;
}

#define CONCAT(name, number) name##number
#define EXPAND_AND_CONCAT(name, number) CONCAT(name, number)
#define step EXPAND_AND_CONCAT(step_, __COUNTER__)

#define step_0 unused_step
/* For a long string, sets the hash `h` and evaluates to a bound above the length `l`, so that the loop does not run. */
#define step_1 (l <= MAX_SHORT_STRING_LENGTH ? 1 : (h = hash_long_string(str, l), l + 1))
#define step_2 1

#endif
