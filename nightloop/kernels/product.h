/* Products of matrices that fit a core's cache, for kernels that would spend longer calling BLAS than in it. */
#pragma once
#include "pairs.h"

/* Entry (i, j) is at[i * down + j * across], so a transposition costs nothing. */
typedef struct {
    const float *at;
    int64_t down, across;
} strided;

/* Two vectors of sums for each row leave just enough registers for the operands. */
enum { TALL = REGISTERS == 32 ? 8 : 6 };

INLINE int64_t in_whole_vectors(int64_t count) { return LANES * blocks_of(LANES, count); }

/* The rows of scratch are one vector longer than they need be, or rows a power of two apart would evict each other. */
INLINE int64_t spaced(int64_t columns) { return columns + LANES; }

INLINE vector add_products(int paired, vector sums, float a, vector b) {
#ifdef HAS_PAIRS
    if (paired) return add_dot_products(sums, a, b);
#endif
    return sums + a * b;
}

INLINE void product_tile(int paired, int rows, int vectors, float *c, int64_t c_down, strided a, const float *b,
                         int64_t b_down, int64_t depth, int add) {
    vector sums[TALL][2];
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < vectors; j++) sums[i][j] = add ? ((vector *)(c + i * c_down))[j] : (vector){0};
    for (int64_t p = 0; p < depth; p++, a.at += a.across, b += b_down)
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < vectors; j++)
                sums[i][j] = add_products(paired, sums[i][j], a.at[i * a.down], ((const vector *)b)[j]);
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < vectors; j++) ((vector *)(c + i * c_down))[j] = sums[i][j];
}

INLINE void product_strip(int paired, int vectors, float *c, int64_t c_down, strided a, const float *b, int64_t b_down,
                          int64_t rows, int64_t depth, int add) {
#define TILES(size, wanted)                                              \
    for (; wanted; rows -= size, c += size * c_down, a.at += size * a.down) \
    product_tile(paired, size, vectors, c, c_down, a, b, b_down, depth, add)
    TILES(TALL, rows == TALL || rows > TALL + 2); /* two tiles of four beat six and two */
    TILES(4, rows >= 4);
    TILES(1, rows);
#undef TILES
}

/* c [rows, columns] = a [rows, depth] b [depth, columns], plus c if `add`. The columns are whole vectors. */
static void product(float *c, int64_t c_down, strided a, const float *b, int64_t b_down, int64_t rows, int64_t columns,
                    int64_t depth, int add) {
    int64_t j = 0;
    for (; j + 2 * LANES <= columns; j += 2 * LANES)
        product_strip(0, 2, c + j, c_down, a, b + j, b_down, rows, depth, add);
    if (j < columns) product_strip(0, 1, c + j, c_down, a, b + j, b_down, rows, depth, add);
}

#ifdef HAS_PAIRS
/* A block of a, once paired, and a strip of b fit the innermost cache together. */
enum { BLOCK_ROWS = 128, BLOCK_DEPTH = 128, BLOCK_PAIRS = BLOCK_DEPTH / 2 };

INLINE void product_of_pairs(float *c, int64_t c_down, strided a, const float *b, int64_t b_down, int64_t rows,
                             int64_t columns, int64_t depth, int add) {
    _Alignas(64) float b_pairs[BLOCK_PAIRS * 2 * LANES];
    int64_t pairs = blocks_of(2, depth);
    for (int64_t j = 0; j < columns; j += 2 * LANES)
        if (j + 2 * LANES <= columns) {
            pair_rows(b_pairs, 2 * LANES, b + j, b_down, depth, 2 * LANES);
            product_strip(1, 2, c + j, c_down, a, b_pairs, 2 * LANES, rows, pairs, add);
        } else {
            pair_rows(b_pairs, LANES, b + j, b_down, depth, LANES);
            product_strip(1, 1, c + j, c_down, a, b_pairs, LANES, rows, pairs, add);
        }
}

static inline void product_of_block(float *c, int64_t c_down, strided a, const float *b, int64_t b_down, int64_t rows,
                                    int64_t columns, int64_t depth, int add) {
    _Alignas(64) float a_pairs[BLOCK_ROWS * BLOCK_PAIRS];
    strided paired;
    if (a.across == 1) {
        paired = (strided){a_pairs, in_whole_vectors(blocks_of(2, depth)), 1};
        pair_neighbours(a_pairs, paired.down, a.at, a.down, rows, depth);
    } else {
        paired = (strided){a_pairs, 1, in_whole_vectors(rows)};
        pair_rows(a_pairs, paired.across, a.at, a.across, depth, rows);
    }
    product_of_pairs(c, c_down, paired, b, b_down, rows, columns, depth, add);
}
#endif

/* As `product`, but with `is_bf16` the operands are rounded to bf16 where that is quicker. The sums stay fp32. */
static inline void product_in(int is_bf16, float *c, int64_t c_down, strided a, const float *b, int64_t b_down,
                              int64_t rows, int64_t columns, int64_t depth, int add) {
#ifdef HAS_PAIRS
    int is_dense = a.across == 1 || a.down == 1;
    if (is_bf16 && is_dense && depth && pairs_are_quicker()) {
        for (int64_t i = 0; i < rows; i += BLOCK_ROWS)
            for (int64_t p = 0; p < depth; p += BLOCK_DEPTH) {
                strided block = {a.at + i * a.down + p * a.across, a.down, a.across};
                product_of_block(c + i * c_down, c_down, block, b + p * b_down, b_down, least(BLOCK_ROWS, rows - i),
                                 columns, least(BLOCK_DEPTH, depth - p), add || p);
            }
        return;
    }
#endif
    product(c, c_down, a, b, b_down, rows, columns, depth, add);
}

INLINE void copy_rows(float *to, int64_t to_down, const float *from, int64_t from_down, int64_t rows, int64_t columns) {
    for (int64_t i = 0; i < rows; i++) {
        SIMD for (int64_t j = 0; j < columns; j++) to[i * to_down + j] = from[i * from_down + j];
    }
}

/* to [columns, rows] = the transpose of from [rows, columns]. */
static inline void copy_turned(float *to, int64_t to_down, const float *from, int64_t from_down, int64_t rows,
                               int64_t columns) {
    for (int64_t i = 0; i < rows; i += LANES)
        for (int64_t j = 0; j < columns; j += LANES)
            if (i + LANES <= rows && j + LANES <= columns) {
                vector square[LANES];
                for (int r = 0; r < LANES; r++) square[r] = *(const vector *)(from + (i + r) * from_down + j);
                transpose(square);
                for (int r = 0; r < LANES; r++) *(vector *)(to + (j + r) * to_down + i) = square[r];
            } else
                for (int64_t r = i; r < least(i + LANES, rows); r++)
                    for (int64_t s = j; s < least(j + LANES, columns); s++)
                        to[s * to_down + r] = from[r * from_down + s];
}
