/* What is done to each token alone. Torch takes several passes over memory for each, and these take one. */
#include "scalar.h"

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

/* x is [rows, heads, width], and row r is at time r % length. cos and sin are [length, pairs]. */
void rotate(float *y, const float *x, const float *cos, const float *sin, int64_t rows, int64_t length, int64_t heads,
            int64_t width, int64_t pairs, int64_t neighbours, float sense, int64_t threads) {
    PARALLEL_ROWS for (int64_t row = 0; row < rows; row++) {
        const float *c = cos + row % length * pairs, *s = sin + row % length * pairs;
        if (2 * pairs < width) memcpy(y + row * heads * width, x + row * heads * width, sizeof(float) * heads * width);
        for (int64_t head = 0; head < heads; head++) {
            int64_t first = (row * heads + head) * width + (neighbours ? width - 2 * pairs : 0);
#define TURN(one, other)                                                           \
    SIMD for (int64_t j = 0; j < pairs; j++) {                                     \
        float a = x[first + one], b = x[first + other], sine = sense * s[j];       \
        y[first + one] = a * c[j] - b * sine, y[first + other] = a * sine + b * c[j]; \
    }
            if (neighbours) {
                TURN(2 * j, 2 * j + 1)
            } else {
                TURN(j, j + pairs)
            }
        }
    }
}

enum { SPAN = 4096 };

INLINE float at_most(float x, float limit) { return x > limit ? limit : x; }
INLINE float within(float x, float limit) { return x < -limit ? -limit : at_most(x, limit); }

INLINE void hidden_span(int kind, float *y, const float *up, const float *gate, float limit, int64_t from, int64_t to) {
    if (gate) {
        SIMD for (int64_t i = from; i < to; i++)
            y[i] = activate(kind, at_most(gate[i], limit)).value * within(up[i], limit);
    } else {
        SIMD for (int64_t i = from; i < to; i++) y[i] = activate(kind, up[i]).value;
    }
}

INLINE void hidden_span_backward(int kind, float *d_up, float *d_gate, const float *d_y, const float *up,
                                 const float *gate, float limit, int64_t from, int64_t to) {
    if (gate) {
        SIMD for (int64_t i = from; i < to; i++) {
            activated open = activate(kind, at_most(gate[i], limit));
            float by_up = d_y[i] * open.value, by_gate = d_y[i] * open.slope * within(up[i], limit);
            d_up[i] = fabsf(up[i]) > limit ? 0 : by_up;
            d_gate[i] = gate[i] > limit ? 0 : by_gate;
        }
    } else {
        SIMD for (int64_t i = from; i < to; i++) d_up[i] = d_y[i] * activate(kind, up[i]).slope;
    }
}

void hidden_forward(float *y, const float *up, const float *gate, int64_t count, int64_t kind, float limit,
                    int64_t threads) {
    PARALLEL_ROWS for (int64_t from = 0; from < count; from += SPAN)
        WITH_KIND(kind, hidden_span, y, up, gate, limit, from, least(from + SPAN, count));
}

void hidden_backward(float *d_up, float *d_gate, const float *d_y, const float *up, const float *gate, int64_t count,
                     int64_t kind, float limit, int64_t threads) {
    PARALLEL_ROWS for (int64_t from = 0; from < count; from += SPAN)
        WITH_KIND(kind, hidden_span_backward, d_up, d_gate, d_y, up, gate, limit, from, least(from + SPAN, count));
}
