/* AVX-512's dot product of bf16 pairs. A pair takes the room of one float, and one instruction does the work of two.
 *
 * The instructions are written as assembly. A compiler that was allowed them would use them on any processor.
 */
#pragma once
#include "scalar.h"

#if defined(__AVX512F__) && defined(__linux__) && __has_include(<avx512bf16intrin.h>)
#define HAS_PAIRS 1

/* Intel's processors have the instruction too, but there it is slower than two in fp32. */
INLINE int pairs_are_quicker(void) { return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16"); }

/* Each lane of `sums`, plus the dot product of `pair` with that lane's pair. */
INLINE vector add_dot_products(vector sums, float pair, vector pairs) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(_mm512_set1_ps(pair)), "v"(pairs));
    return sums;
}

/* The lanes of `first` and then those of `second`, rounded to bf16. */
INLINE __m512i round_both(__m512 first, __m512 second) {
    __m512i halves;
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(first), "v"(second));
    return halves;
}

/* The next vector of a row that has `left` entries left, with zeros after its end. */
INLINE __m512 load_at_most(const float *from, int64_t left) {
    if (left >= LANES) return _mm512_loadu_ps(from);
    return _mm512_maskz_loadu_ps((1 << greatest(left, 0)) - 1, from);
}

/* Pairs each row's neighbours: to [rows, columns / 2], in whole vectors. */
INLINE void pair_neighbours(float *to, int64_t to_down, const float *from, int64_t from_down, int64_t rows,
                            int64_t columns) {
    for (int64_t j = 0; j < columns; j += 2 * LANES)
        for (int64_t i = 0; i < rows; i++) {
            __m512 first = load_at_most(from + i * from_down + j, columns - j);
            __m512 second = load_at_most(from + i * from_down + j + LANES, columns - j - LANES);
            _mm512_storeu_si512(to + i * to_down + j / 2, round_both(first, second));
        }
}

/* Pairs each even row with the next: to [rows / 2, columns], in whole vectors. */
INLINE void pair_rows(float *to, int64_t to_down, const float *from, int64_t from_down, int64_t rows, int64_t columns) {
    static const int16_t zipped[] = {ZIP(0), ZIP(LANES / 2)};
    __m512i order = _mm512_loadu_si512(zipped);
    for (int64_t j = 0; j < columns; j += LANES)
        for (int64_t i = 0; i < rows; i += 2) {
            __m512 upper = load_at_most(from + i * from_down + j, columns - j);
            __m512 lower = _mm512_setzero_ps();
            if (i + 1 < rows) lower = load_at_most(from + (i + 1) * from_down + j, columns - j);
            _mm512_storeu_si512(to + i / 2 * to_down + j, _mm512_permutexvar_epi16(order, round_both(upper, lower)));
        }
}
#endif
