/* A matrix that is laid out once for many products with a few rows each, where `product_in` would do that every time.
 *
 * It is kept in strips of STRIP columns, each without gaps, and in pairs of bf16 if those are allowed and quicker.
 * Its room holds one form at a time: as it is, for `times`, or turned, for `times_turned`.
 */
#pragma once
#include "product.h"

enum { STRIP = 2 * LANES, PACKED_ROWS = 8, PACKED_DEPTH = 512 };

typedef struct {
    const float *source; /* [rows, columns] */
    int64_t down, rows, columns, is_bf16;
    float *room; /* for rows and columns that are both rounded up to whole strips */
} packed;

INLINE int is_paired(const packed *m) {
#ifdef HAS_PAIRS
    return m->is_bf16 && pairs_are_quicker();
#else
    return 0;
#endif
}

/* Lays out the rows [first, end) for `times`. The earlier rows must have been laid out already. */
static inline void pack(const packed *m, int64_t first, int64_t end) {
    for (int64_t j = 0; j < m->columns; j += STRIP) {
        float *strip = m->room + j * m->rows;
        int64_t width = least(STRIP, m->columns - j);
#ifdef HAS_PAIRS
        if (is_paired(m)) {
            int64_t even = first - first % 2;
            pair_rows(strip + even / 2 * STRIP, STRIP, m->source + even * m->down + j, m->down, end - even, width);
            continue;
        }
#endif
        copy_rows(strip + first * STRIP, STRIP, m->source + first * m->down + j, m->down, end - first, width);
    }
}

/* Lays out the rows [first, end) for `times_turned`. */
static inline void pack_turned(const packed *m, int64_t first, int64_t end) {
    for (int64_t count; first < end; first += count) {
        int64_t within = first % STRIP;
        count = least(STRIP - within, end - first);
        float *to = m->room + (first - within) * m->columns + within;
        const float *from = m->source + first * m->down;
#ifdef HAS_PAIRS
        if (is_paired(m)) {
            for (int64_t j = 0; j < m->columns; j += STRIP) {
                _Alignas(64) float pairs[STRIP * LANES];
                int64_t width = least(STRIP, m->columns - j);
                pair_neighbours(pairs, LANES, from + j, m->down, count, width);
                copy_turned(to + j / 2 * STRIP, STRIP, pairs, LANES, count, blocks_of(2, width));
            }
            continue;
        }
#endif
        copy_turned(to, STRIP, from, m->down, count, m->columns);
    }
}

/* Rows of floats, `down` apart. */
typedef struct {
    float *at;
    int64_t down;
} rows_at;

INLINE void times_strip(int paired, int vectors, rows_at c, strided a, const float *strip, int64_t rows, int64_t depth,
                        int add) {
    if (rows == 2) product_tile(paired, 2, vectors, c.at, c.down, a, strip, STRIP, depth, add);
    else product_strip(paired, vectors, c.at, c.down, a, strip, STRIP, rows, depth, add);
}

/* For up to PACKED_ROWS rows. A strip that ends within a vector is summed aside, so nothing is written past it. */
INLINE void times_strips(int paired, rows_at c, strided a, const float *strips, int64_t strip_depth, int64_t rows,
                         int64_t columns, int64_t depth, int add) {
    for (int64_t j = 0; j < columns; j += STRIP) {
        _Alignas(64) float aside[PACKED_ROWS * STRIP];
        int64_t width = least(STRIP, columns - j), is_ragged = width % LANES;
        rows_at sums = is_ragged ? (rows_at){aside, STRIP} : (rows_at){c.at + j, c.down};
        if (is_ragged && add) copy_rows(aside, STRIP, c.at + j, c.down, rows, width);
        if (width > LANES) times_strip(paired, 2, sums, a, strips + j * strip_depth, rows, depth, add);
        else times_strip(paired, 1, sums, a, strips + j * strip_depth, rows, depth, add);
        if (is_ragged) copy_rows(c.at + j, c.down, aside, STRIP, rows, width);
    }
}

static inline void times_room(rows_at c, rows_at a, const packed *m, int64_t strip_depth, int64_t rows, int64_t columns,
                              int64_t depth, int add) {
    for (; rows > 0; rows -= PACKED_ROWS, c.at += PACKED_ROWS * c.down, a.at += PACKED_ROWS * a.down) {
        int64_t count = least(PACKED_ROWS, rows);
#ifdef HAS_PAIRS
        if (is_paired(m)) {
            for (int64_t p = 0; p < depth; p += PACKED_DEPTH) {
                _Alignas(64) float pairs[PACKED_ROWS * PACKED_DEPTH / 2];
                int64_t block = least(PACKED_DEPTH, depth - p);
                pair_neighbours(pairs, PACKED_DEPTH / 2, a.at + p, a.down, count, block);
                times_strips(1, c, (strided){pairs, PACKED_DEPTH / 2, 1}, m->room + p / 2 * STRIP, strip_depth, count,
                             columns, blocks_of(2, block), add || p);
            }
            continue;
        }
#endif
        times_strips(0, c, (strided){a.at, a.down, 1}, m->room, strip_depth, count, columns, depth, add);
    }
}

/* c [rows, m.columns] = a [rows, used] times the first `used` rows of m, plus c if `add`. */
INLINE void times(rows_at c, rows_at a, int64_t rows, const packed *m, int64_t used, int add) {
    times_room(c, a, m, m->rows, rows, m->columns, used, add);
}

/* c [rows, used] = a [rows, m.columns] times the transpose of the first `used` rows of m, plus c if `add`. */
INLINE void times_turned(rows_at c, rows_at a, int64_t rows, const packed *m, int64_t used, int add) {
    times_room(c, a, m, m->columns, rows, used, m->columns, add);
}
