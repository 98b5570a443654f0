/* A hybrid's sublayers, one chunk of one row of the batch at a time. hybrid_sublayers.py fills the struct. */
#pragma once
#include "neurons.h"
#include "packed.h"
#include "rows.h"

enum { ATTENTION, KENYON_CELLS };

/* In arrays for all tokens, a row is [batch, length]. Every width is whole vectors. */
typedef struct {
    int64_t kind, length;
    packed into, out; /* [inner, d] and [d, mixed_width] */
    float *normed, *scales, *hidden, *mixed;
    void *d_hidden, *d_output; /* in the precision of the products */

    int64_t heads, pairs, stride, head_room;
    const float *cos, *sin; /* [length, pairs] */
    float *head_rooms;      /* [batch, heads, 3, head_room], for packed keys and values */
    float *log_sums;        /* [batch, length, heads], of the exponentials of the scores */
    float *d_cache;         /* keys, then values: [batch, heads, 2, length, c] */

    int64_t cells, winners, is_spiking;
    const float *vectors; /* [3, inner]: each cell's gain and inhibition, and then the leak */
    float *d_vectors;     /* [batch, 3, inner] */
    uint8_t *won;
} sublayer;

/* The tokens [first, first + count) of row b. `row` is the first one's row in arrays for all tokens. */
typedef struct {
    int64_t b, first, count, row;
} span;

/* Adds the sublayer's output to x [count, d]. Its matrices are packed turned. */
void sublayer_forward(float *x, const float *offset, const sublayer *s, span at, float *room);

/* Turns d_x into the gradient of the input, and adds to `d_offset`. Its matrices are packed as they are. */
void sublayer_backward(float *d_x, float *d_offset, const sublayer *s, span at, float *room);

#define RMS_EPSILON 1e-5f

/* Scales x to a root mean square of 1, and returns the factor. */
INLINE float to_unit_rms(float *x, int64_t n) {
    float scale = inverse_rms(x, n, RMS_EPSILON);
    SIMD EACH_CELL x[i] *= scale;
    return scale;
}

INLINE void through_unit_rms(float *restrict d, const float *restrict unit, float scale, int64_t n) {
    float along = dot_product(d, unit, n);
    SIMD EACH_CELL d[i] = scale * (d[i] - along / n * unit[i]);
}

INLINE void add_to(float *restrict sum, const float *restrict x, float factor, int64_t n) {
    SIMD EACH_CELL sum[i] += factor * x[i];
}
