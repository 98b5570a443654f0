/* bf16 is the upper half of a float. Kernels that read or write it still compute in fp32. */
#pragma once
#include "scalar.h"

typedef union {
    float value;
    uint32_t bits;
} float_bits;

/* Entry i of an array that is bf16 or fp32. Where `is_bf16` is a constant, a loop over these becomes vector code. */
INLINE float load(int is_bf16, const void *array, int64_t i) {
    if (!is_bf16) return ((const float *)array)[i];
    return (float_bits){.bits = (uint32_t)((const uint16_t *)array)[i] << 16}.value;
}

/* It rounds to the nearest, and a tie to the even, as torch does. */
INLINE void store(int is_bf16, void *array, int64_t i, float value) {
    if (!is_bf16) {
        ((float *)array)[i] = value;
        return;
    }
    uint32_t bits = (float_bits){value}.bits;
    uint32_t rounded = bits + 0x7FFF + (bits >> 16 & 1);
    ((uint16_t *)array)[i] = (value == value ? rounded : 0x7FC00000) >> 16; /* a NaN's bits could carry into its sign */
}

/* One copy of an inlined loop for each precision, so that no loop has to ask. */
#define WITH_PRECISION(is_bf16, loop, ...) ((is_bf16) ? loop(1, __VA_ARGS__) : loop(0, __VA_ARGS__))

INLINE void load_each(int is_bf16, float *to, const void *from, int64_t first, int64_t count) {
    SIMD for (int64_t i = 0; i < count; i++) to[i] = load(is_bf16, from, first + i);
}

INLINE void store_each(int is_bf16, void *to, int64_t first, const float *from, int64_t count) {
    SIMD for (int64_t i = 0; i < count; i++) store(is_bf16, to, first + i, from[i]);
}

/* Copies `count` entries of an array, from its entry `first` on, into floats. */
INLINE void load_span(int is_bf16, float *to, const void *from, int64_t first, int64_t count) {
    WITH_PRECISION(is_bf16, load_each, to, from, first, count);
}

/* Copies `count` floats into an array, from its entry `first` on. */
INLINE void store_span(int is_bf16, void *to, int64_t first, const float *from, int64_t count) {
    WITH_PRECISION(is_bf16, store_each, to, first, from, count);
}
