/* Functions of one number, written so that a loop over them becomes vector code. The C library's would not. */
#pragma once
#include <math.h>
#include <stdlib.h>

#include "vector.h"

#define PRAGMA(text) _Pragma(#text)
#define SIMD PRAGMA(omp simd)
#define SIMD_SUM(...) PRAGMA(omp simd reduction(+ : __VA_ARGS__))
/* Every kernel's last argument is `threads`. No sum crosses tasks, so their number never changes a result. */
#define PARALLEL PRAGMA(omp parallel for num_threads(threads) schedule(static, 1))
#define PARALLEL_ROWS PRAGMA(omp parallel for num_threads(threads) schedule(static))

/* A sum over rows, as for a weight's gradient, is left as one partial sum for each band of this many. */
enum { BAND = 64 };

INLINE int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t blocks_of(int64_t size, int64_t count) { return (count + size - 1) / size; }

/* Zeroed, on a cache line, and never much larger than tensors that exist already. The caller frees it. */
static inline float *scratch(int64_t floats) {
    size_t bytes = 64 * (floats / 16 + 1);
    float *room = aligned_alloc(64, bytes);
    if (!room) abort();
    return memset(room, 0, bytes);
}

/* e^x = 2^n e^r, with e^r from a polynomial. Within 3e-7 of it; exactly 0 below -87; NaN stays NaN. */
INLINE float exponential(float x) {
    const float to_integer = 0x1.8p23f + 127;
    x = x > 88.0f ? 88.0f : x;
    union {
        float value;
        uint32_t bits;
    } power = {x * 1.44269504f + to_integer};
    float n = power.value - to_integer, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    power.bits <<= 23;
    float near = 1 + r * (0.9999997f + r * (0.4999915f + r * (0.16667636f + r * (0.04189793f + r * 0.00829032f))));
    return x < -87.0f ? 0 : near * power.value;
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

INLINE vector larger(vector a, vector b) { return either(a > b, a, b); }

/* Lane by lane, since clang makes scalar code of a reduction to a maximum. */
INLINE float largest(const float *values, int64_t count) {
    vector tops = -INFINITY + (vector){0};
    int64_t j = 0;
    for (; j + 4 * LANES <= count; j += 4 * LANES) { /* in pairs, so that few comparisons wait for `tops` */
        const vector *next = (const vector *)(values + j);
        tops = larger(tops, larger(larger(next[0], next[1]), larger(next[2], next[3])));
    }
    for (; j + LANES <= count; j += LANES) tops = larger(tops, *(const vector *)(values + j));
    float top = -INFINITY;
    for (int lane = 0; lane < LANES; lane++) top = top > tops[lane] ? top : tops[lane];
    for (; j < count; j++) top = top > values[j] ? top : values[j];
    return top;
}

enum { SILU, GELU, GELU_NEW, TANH, RELU2 };

typedef struct {
    float value, slope;
} activated;

INLINE activated activate(int kind, float x) {
    if (kind == GELU) { /* the normal distribution's tail, by Abramowitz and Stegun's 26.2.17 */
        float t = 1 / (1 + 0.2316419f * fabsf(x)), density = 0.39894228f * exponential(-0.5f * x * x);
        float series = 0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
        float tail = density * t * series, below = x < 0 ? tail : 1 - tail;
        return (activated){x * below, below + x * density};
    }
    if (kind == RELU2) {
        float positive = x < 0 ? 0 : x;
        return (activated){positive * positive, 2 * positive};
    }
    if (kind == TANH) {
        float value = 2 * sigmoid(2 * x) - 1;
        return (activated){value, 1 - value * value};
    }
    float linear = kind == SILU ? 1 : 1.59576912f, cubic = kind == SILU ? 0 : 0.07135482f * x * x;
    float open = sigmoid(x * (linear + cubic));
    return (activated){x * open, open + x * open * (1 - open) * (linear + 3 * cubic)};
}

/* One copy of a loop for each kind, so that no loop has to ask. */
#define WITH_KIND(kind, loop, ...)                  \
    (kind == SILU       ? loop(SILU, __VA_ARGS__)     \
     : kind == GELU     ? loop(GELU, __VA_ARGS__)     \
     : kind == GELU_NEW ? loop(GELU_NEW, __VA_ARGS__) \
     : kind == RELU2    ? loop(RELU2, __VA_ARGS__)    \
                        : loop(TANH, __VA_ARGS__))
