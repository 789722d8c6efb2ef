/* The variadic functions of the module API, which stable Rust cannot define. Each forwards its variadic arguments as a
 * pointer to a va_list, which Rust reads with the ternkv_next_* functions and ternkv_format. */

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void ternkv_set_errno(int value) { errno = value; }
void *ternkv_next_pointer(va_list *varargs) { return va_arg(*varargs, void *); }
size_t ternkv_next_size(va_list *varargs) { return va_arg(*varargs, size_t); }
long long ternkv_next_integer(va_list *varargs) { return va_arg(*varargs, long long); }

/* Does not consume `varargs`, so it can be called once to get the length and again to write the output. */
int ternkv_format(char *out, size_t capacity, const char *format, va_list *varargs) {
    va_list varargs_copy;
    va_copy(varargs_copy, *varargs);
    int length = vsnprintf(out, capacity, format, varargs_copy);
    va_end(varargs_copy);
    return length;
}

/* Defines the variadic function `name`, which calls the Rust function `name##_varargs` with `arguments`. The remaining
 * macro arguments declare the fixed parameters, of which the final one must be named `last`. */
#define DEFINE_VARIADIC(type, name, arguments, ...) \
    type name##_varargs(__VA_ARGS__, va_list *);    \
    type name(__VA_ARGS__, ...) {                   \
        va_list varargs;                            \
        va_start(varargs, last);                    \
        type result = name##_varargs arguments;     \
        va_end(varargs);                            \
        return result;                              \
    }

DEFINE_VARIADIC(void *, ternkv_call, (ctx, name, last, &varargs),
                void *ctx, const char *name, const char *last)
DEFINE_VARIADIC(int, ternkv_replicate, (ctx, name, last, &varargs),
                void *ctx, const char *name, const char *last)
DEFINE_VARIADIC(int, ternkv_hash_set, (key, last, &varargs), void *key, int last)
DEFINE_VARIADIC(int, ternkv_hash_get, (key, last, &varargs), void *key, int last)
DEFINE_VARIADIC(int, ternkv_log, (ctx, level, last, &varargs),
                void *ctx, const char *level, const char *last)
DEFINE_VARIADIC(int, ternkv_log_io_error, (io, level, last, &varargs),
                void *io, const char *level, const char *last)
DEFINE_VARIADIC(void *, ternkv_string_printf, (ctx, last, &varargs), void *ctx, const char *last)
DEFINE_VARIADIC(int, ternkv_error_format, (ctx, last, &varargs), void *ctx, const char *last)

/* Rust has no long double type. The functions below convert it to and from text, and call these Rust functions. */

int ternkv_reply_digits(void *ctx, const char *digits);
void *ternkv_string_create(void *ctx, const char *bytes, size_t length);
const char *ternkv_string_bytes(void *string, size_t *length);
void ternkv_save_buffer(void *io, const char *bytes, size_t length);
const char *ternkv_load_borrowed_buffer(void *io, size_t *length);

/* Large enough for LDBL_MAX in fixed-point notation. */
enum { MAX_LONG_DOUBLE_CHARS = 5120 };

/* Omits trailing zeros of the fraction, and returns the length. */
static size_t format_fixed_point(char *digits, long double number) {
    size_t length = (size_t)snprintf(digits, MAX_LONG_DOUBLE_CHARS, "%.17Lf", number);
    while (strchr(digits, '.') && strchr("0.", digits[length - 1])) digits[--length] = 0;
    return length;
}

int ternkv_reply_long_double(void *ctx, long double number) {
    char digits[MAX_LONG_DOUBLE_CHARS];
    format_fixed_point(digits, number);
    return ternkv_reply_digits(ctx, digits);
}

void *ternkv_string_from_long_double(void *ctx, long double number, int is_fixed_point) {
    char digits[MAX_LONG_DOUBLE_CHARS];
    size_t length = is_fixed_point ? format_fixed_point(digits, number)
                                   : (size_t)snprintf(digits, MAX_LONG_DOUBLE_CHARS, "%.17Lg", number);
    return ternkv_string_create(ctx, digits, length);
}

int ternkv_string_to_long_double(void *string, long double *out) {
    size_t length;
    char *end;
    const char *text = ternkv_string_bytes(string, &length);
    errno = 0;
    long double number = strtold(text, &end);
    int is_out_of_range = errno == ERANGE && (isinf(number) || number == 0);
    if (length == 0 || end != text + length || isspace((unsigned char)*text) || isnan(number) || is_out_of_range) {
        return 1;
    }
    *out = number;
    return 0;
}

/* Saves `number` in hexadecimal notation, which is exact, including the NUL terminator. */
void ternkv_save_long_double(void *io, long double number) {
    char digits[MAX_LONG_DOUBLE_CHARS];
    ternkv_save_buffer(io, digits, (size_t)snprintf(digits, MAX_LONG_DOUBLE_CHARS, "%La", number) + 1);
}

long double ternkv_load_long_double(void *io) {
    size_t length;
    const char *text = ternkv_load_borrowed_buffer(io, &length);
    return length > 0 && text[length - 1] == 0 ? strtold(text, NULL) : 0;
}
