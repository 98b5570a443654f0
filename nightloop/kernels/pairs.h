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

/* The lanes of the next vector that a row fills, if it has so many entries left. */
INLINE __mmask16 filled_lanes(int64_t left) { return (1 << least(greatest(left, 0), LANES)) - 1; }

/* Pairs each row's neighbours: to [rows, columns / 2], in whole vectors. */
INLINE void pair_neighbours(float *to, int64_t to_down, const float *from, int64_t from_down, int64_t rows,
                            int64_t columns) {
    for (int64_t j = 0; j < columns; j += 2 * LANES) {
        __mmask16 of_first = filled_lanes(columns - j), of_second = filled_lanes(columns - j - LANES);
#pragma GCC unroll 4
        for (int64_t i = 0; i < rows; i++) {
            __m512 first = _mm512_maskz_loadu_ps(of_first, from + i * from_down + j);
            __m512 second = _mm512_maskz_loadu_ps(of_second, from + i * from_down + j + LANES);
            _mm512_storeu_si512(to + i * to_down + j / 2, round_both(first, second));
        }
    }
}

/* Pairs each even row with the next, or a last one with zeros: to [rows / 2, columns], in whole vectors. */
INLINE void pair_rows(float *to, int64_t to_down, const float *from, int64_t from_down, int64_t rows, int64_t columns) {
    static const int16_t zipped[] = {ZIP(0), ZIP(LANES / 2)};
    __m512i order = _mm512_loadu_si512(zipped);
    for (int64_t i = 0; i < rows; i += 2, to += to_down, from += 2 * from_down)
        for (int64_t j = 0; j < columns; j += LANES) {
            __mmask16 lanes = filled_lanes(columns - j);
            __m512 upper = _mm512_maskz_loadu_ps(lanes, from + j);
            __m512 lower = _mm512_maskz_loadu_ps(i + 1 < rows ? lanes : 0, from + from_down + j);
            _mm512_storeu_si512(to + j, _mm512_permutexvar_epi16(order, round_both(upper, lower)));
        }
}
#endif
