/* Dropout whose mask is a hash of a seed and each entry's place, so that it needs neither a generator nor memory. */
#include "bf16.h"

enum { SPAN = 4096 };

/* MurmurHash3's last step. Each bit of x flips each bit of the result half of the time. */
INLINE uint32_t scramble(uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
}

INLINE void drop_span(int is_bf16, void *y, const void *x, int64_t from, int64_t to, float share, uint64_t seed) {
    uint32_t lowest_kept = share * 0x1p24f;
    float scale = 1 / (1 - share);
    SIMD for (int64_t i = from; i < to; i++) {
        uint32_t draw = scramble(scramble((uint32_t)i + (uint32_t)seed) ^ (uint32_t)(seed >> 32)) >> 8;
        store(is_bf16, y, i, load(is_bf16, x, i) * (draw >= lowest_kept ? scale : 0));
    }
}

void drop(void *y, const void *x, int64_t count, float share, uint64_t seed, int64_t is_bf16, int64_t threads) {
    PARALLEL_ROWS for (int64_t from = 0; from < count; from += SPAN)
        WITH_PRECISION(is_bf16, drop_span, y, x, from, least(from + SPAN, count), share, seed);
}
