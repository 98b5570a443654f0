/* What is done to each token alone. Torch takes several passes over memory for each, and these take one. */
#include "bf16.h"
#include "gate.h"

void rms_forward(float *y, float *inverses, const float *x, const float *weight, int64_t rows, int64_t width, float eps,
                 int64_t threads) {
    PARALLEL_ROWS for (int64_t row = 0; row < rows; row++) {
        const float *own = x + row * width;
        float squares = 0;
        SIMD_SUM(squares) for (int64_t j = 0; j < width; j++) squares += own[j] * own[j];
        float inverse = inverses[row] = 1 / sqrtf(squares / width + eps);
        SIMD for (int64_t j = 0; j < width; j++) y[row * width + j] = own[j] * inverse * weight[j];
    }
}

void rms_backward(float *d_x, float *d_weights, const float *d_y, const float *x, const float *weight,
                  const float *inverses, int64_t rows, int64_t width, int64_t threads) {
    PARALLEL_ROWS for (int64_t band = 0; band < rows; band += BAND)
        for (int64_t row = band; row < least(band + BAND, rows); row++) {
            const float *own = x + row * width, *d = d_y + row * width, inverse = inverses[row];
            float *d_weight = d_weights + band / BAND * width, along = 0;
            SIMD_SUM(along) for (int64_t j = 0; j < width; j++) along += d[j] * weight[j] * (own[j] * inverse);
            along /= width;
            SIMD for (int64_t j = 0; j < width; j++) {
                float unit = own[j] * inverse;
                d_x[row * width + j] = inverse * (d[j] * weight[j] - along * unit);
                d_weight[j] += d[j] * unit;
            }
        }
}

/* Turns the pairs of one head, which are entries `one + j step` and `other + j step`. */
INLINE void turn(int is_bf16, void *y, const void *x, const float *cos, const float *sin, int64_t pairs, float sense,
                 int64_t one, int64_t other, int step) {
    /* A head often has 16 pairs. Left to itself, the compiler would want twice as many of bf16 for a vector. */
    PRAGMA(omp simd simdlen(LANES)) for (int64_t j = 0; j < pairs; j++) {
        float a = load(is_bf16, x, one + j * step), b = load(is_bf16, x, other + j * step), sine = sense * sin[j];
        store(is_bf16, y, one + j * step, a * cos[j] - b * sine);
        store(is_bf16, y, other + j * step, a * sine + b * cos[j]);
    }
}

/* x is [rows, heads, width], and row r is at time r % length. cos and sin are [length, pairs]. */
void rotate(void *y, const void *x, const float *cos, const float *sin, int64_t rows, int64_t length, int64_t heads,
            int64_t width, int64_t pairs, int64_t neighbours, float sense, int64_t is_bf16, int64_t threads) {
    int64_t row_bytes = heads * width * (is_bf16 ? 2 : 4);
    PARALLEL_ROWS for (int64_t row = 0; row < rows; row++) {
        const float *c = cos + row % length * pairs, *s = sin + row % length * pairs;
        if (2 * pairs < width) memcpy((char *)y + row * row_bytes, (const char *)x + row * row_bytes, row_bytes);
        for (int64_t first = row * heads * width; first < (row + 1) * heads * width; first += width) {
            int64_t tail = first + width - 2 * pairs;
            if (neighbours) WITH_PRECISION(is_bf16, turn, y, x, c, s, pairs, sense, tail, tail + 1, 2);
            else WITH_PRECISION(is_bf16, turn, y, x, c, s, pairs, sense, first, first + pairs, 1);
        }
    }
}

enum { SPAN = 4096 };

INLINE void hidden_span(int is_bf16, int kind, void *y, const void *ups, const void *gates, float limit, int64_t from,
                        int64_t to) {
    if (gates) {
        SIMD for (int64_t i = from; i < to; i++) {
            float up = load(is_bf16, ups, i), gate = load(is_bf16, gates, i);
            store(is_bf16, y, i, gated_unit(kind, up, gate, limit).value);
        }
    } else {
        SIMD for (int64_t i = from; i < to; i++) store(is_bf16, y, i, plain_unit(kind, load(is_bf16, ups, i)).value);
    }
}

INLINE void hidden_span_backward(int is_bf16, int kind, void *d_up, void *d_gate, const void *d_y, const void *ups,
                                 const void *gates, float limit, int64_t from, int64_t to) {
    if (gates) {
        SIMD for (int64_t i = from; i < to; i++) {
            float up = load(is_bf16, ups, i), gate = load(is_bf16, gates, i), d = load(is_bf16, d_y, i);
            hidden_unit unit = gated_unit(kind, up, gate, limit);
            store(is_bf16, d_up, i, d * unit.by_up);
            store(is_bf16, d_gate, i, d * unit.by_gate);
        }
    } else {
        SIMD for (int64_t i = from; i < to; i++)
            store(is_bf16, d_up, i, load(is_bf16, d_y, i) * plain_unit(kind, load(is_bf16, ups, i)).by_up);
    }
}

/* For WITH_KIND, so that a loop has one copy for each kind in each precision. */
#define IN_ITS_PRECISION(kind, loop, ...) WITH_PRECISION(is_bf16, loop, kind, __VA_ARGS__)

void hidden_forward(void *y, const void *up, const void *gate, int64_t count, int64_t kind, float limit,
                    int64_t is_bf16, int64_t threads) {
    PARALLEL_ROWS for (int64_t from = 0; from < count; from += SPAN)
        WITH_KIND(kind, IN_ITS_PRECISION, hidden_span, y, up, gate, limit, from, least(from + SPAN, count));
}

void hidden_backward(void *d_up, void *d_gate, const void *d_y, const void *up, const void *gate, int64_t count,
                     int64_t kind, float limit, int64_t is_bf16, int64_t threads) {
    PARALLEL_ROWS for (int64_t from = 0; from < count; from += SPAN) {
        int64_t to = least(from + SPAN, count);
        WITH_KIND(kind, IN_ITS_PRECISION, hidden_span_backward, d_up, d_gate, d_y, up, gate, limit, from, to);
    }
}
