/* Passes over one row of numbers. They sum in vectors of their own, as gcc keeps the sums of SIMD_SUM in memory. */
#pragma once
#include "bf16.h"

INLINE float sum_of_lanes(vector sums) {
    float lanes[LANES];
    memcpy(lanes, &sums, sizeof lanes);
#pragma GCC unroll 4
    for (int half = LANES / 2; half; half /= 2)
        for (int lane = 0; lane < half; lane++) lanes[lane] += lanes[lane + half];
    return lanes[0];
}

INLINE float sum_of(const float *values, int64_t count) {
    vector sums = {0};
    int64_t i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES) { /* in pairs, so that few adds wait for `sums` */
        const vector *next = (const vector *)(values + i);
        sums += (next[0] + next[1]) + (next[2] + next[3]);
    }
    for (; i + LANES <= count; i += LANES) sums += *(const vector *)(values + i);
    float sum = sum_of_lanes(sums);
    for (; i < count; i++) sum += values[i];
    return sum;
}

INLINE float dot_product(const float *a, const float *b, int64_t count) {
    vector sums = {0};
    int64_t i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES) {
        const vector *left = (const vector *)(a + i), *right = (const vector *)(b + i);
        sums += (left[0] * right[0] + left[1] * right[1]) + (left[2] * right[2] + left[3] * right[3]);
    }
    for (; i + LANES <= count; i += LANES) sums += *(const vector *)(a + i) * *(const vector *)(b + i);
    float sum = sum_of_lanes(sums);
    for (; i < count; i++) sum += a[i] * b[i];
    return sum;
}

INLINE float inverse_rms(const float *x, int64_t width, float eps) {
    return 1 / sqrtf(dot_product(x, x, width) / width + eps);
}

/* Writes e to the power of each value - `top`, and returns their sum. */
INLINE float exponentiate(float *powers, const float *values, float top, int64_t count) {
    SIMD for (int64_t i = 0; i < count; i++) powers[i] = exponential(values[i] - top);
    return sum_of(powers, count);
}

/* As `store_each`, with every entry times `scale`. */
INLINE void store_scaled(int is_bf16, void *to, int64_t first, const float *from, float scale, int64_t count) {
    SIMD for (int64_t i = 0; i < count; i++) store(is_bf16, to, first + i, scale * from[i]);
}

/* A longer row keeps the processor's own prefetching going. */
enum { MOST_PREFETCHED = 4096 };

/* Asks for a row that is needed next. The processor would not, after so much work on the last without a read. */
INLINE void prefetch_row(const void *array, int64_t row, int64_t row_bytes) {
    const char *first = (const char *)array + row * row_bytes;
    for (int64_t byte = 0; byte < least(row_bytes, MOST_PREFETCHED); byte += 64) __builtin_prefetch(first + byte);
}
