/* What KDA does to each token before the delta rule, in one pass.
 *
 * qkv is [batch, length, 3, heads, width], and `steps`, before their softplus, are [batch, length, heads, width].
 * The outputs q, k, v and log_decay are [batch, heads, length, width].
 */
#include "rows.h"

static const float LEAST_SQUARED_LENGTH = 1e-6f;

typedef struct {
    int64_t batch, length, heads, width;
} shape;

/* log(1 + e) is 2 atanh(e / (2 + e)), whose series is short, as e is at most 1. */
INLINE float softplus(float x) {
    float e = exponential(-fabsf(x)), s = e / (2 + e), t = s * s;
    float series = 1 + t * (1 / 3.0f + t * (1 / 5.0f + t * (1 / 7.0f + t * (1 / 9.0f + t * (1 / 11.0f + t / 13)))));
    return (x < 0 ? 0 : x) + 2 * s * series;
}

INLINE void scale_to(float length, float *y, const float *x, int64_t width) {
    float factor = length / sqrtf(dot_product(x, x, width) + LEAST_SQUARED_LENGTH);
    SIMD for (int64_t j = 0; j < width; j++) y[j] = factor * x[j];
}

INLINE void scale_to_backward(float length, float *d_x, const float *d_y, const float *x, int64_t width) {
    float square = dot_product(x, x, width) + LEAST_SQUARED_LENGTH;
    float factor = length / sqrtf(square), along = dot_product(d_y, x, width) / square;
    SIMD for (int64_t j = 0; j < width; j++) d_x[j] = factor * (d_y[j] - along * x[j]);
}

INLINE int64_t output_at(int64_t row, int64_t head, const shape *s) {
    return ((row / s->length * s->heads + head) * s->length + row % s->length) * s->width;
}

void delta_inputs_forward(float *q, float *k, float *v, float *log_decay, const float *qkv, const float *steps,
                          const float *rates, const shape *s, int64_t threads) {
    int64_t width = s->width, inner = s->heads * width;
    float query_length = 1 / sqrtf(width);
    PARALLEL_ROWS for (int64_t row = 0; row < s->batch * s->length; row++)
        for (int64_t head = 0; head < s->heads; head++) {
            const float *own = qkv + 3 * row * inner + head * width, *step = steps + row * inner + head * width;
            int64_t at = output_at(row, head, s);
            float rate = rates[head];
            scale_to(query_length, q + at, own, width);
            scale_to(1, k + at, own + inner, width);
            SIMD for (int64_t j = 0; j < width; j++) {
                v[at + j] = own[2 * inner + j];
                log_decay[at + j] = -rate * softplus(step[j]);
            }
        }
}

void delta_inputs_backward(float *d_qkv, float *d_steps, const float *d_q, const float *d_k, const float *d_v,
                           const float *d_log_decay, const float *qkv, const float *steps, const float *rates,
                           const shape *s, int64_t threads) {
    int64_t width = s->width, inner = s->heads * width;
    float query_length = 1 / sqrtf(width);
    PARALLEL_ROWS for (int64_t row = 0; row < s->batch * s->length; row++)
        for (int64_t head = 0; head < s->heads; head++) {
            int64_t own = 3 * row * inner + head * width, step = row * inner + head * width;
            int64_t at = output_at(row, head, s);
            float rate = rates[head];
            scale_to_backward(query_length, d_qkv + own, d_q + at, qkv + own, width);
            scale_to_backward(1, d_qkv + own + inner, d_k + at, qkv + own + inner, width);
            SIMD for (int64_t j = 0; j < width; j++) {
                d_qkv[own + 2 * inner + j] = d_v[at + j];
                d_steps[step + j] = -rate * sigmoid(steps[step + j]) * d_log_decay[at + j];
            }
        }
}
