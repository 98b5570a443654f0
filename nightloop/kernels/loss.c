/* The soft cap on logits, and their cross-entropy. Logits and their gradients may be bf16. */
#include "rows.h"

/* The rational function that Eigen uses. Unlike 2 sigmoid(2 x) - 1, it keeps its digits near 0. */
INLINE float hyperbolic_tangent(float x) {
    const float saturated = 7.9053111f;
    x = x > saturated ? saturated : x;
    x = x < -saturated ? -saturated : x;
    float s = x * x;
    float highest = 5.12229709e-8f + s * (-8.60467152e-11f + s * (2.00018790e-13f + s * -2.76076848e-16f));
    float above = 4.89352456e-3f + s * (6.37261929e-4f + s * (1.48572236e-5f + s * highest));
    float below = 4.89352519e-3f + s * (2.26843463e-3f + s * (1.18534706e-4f + s * 1.19825839e-6f));
    return x * above / below;
}

INLINE void cap_row(int is_bf16, float *capped, const void *logits, float cap, int64_t from, int64_t to) {
    float inverse = 1 / cap;
    SIMD for (int64_t i = from; i < to; i++) capped[i] = cap * hyperbolic_tangent(inverse * load(is_bf16, logits, i));
}

void cap_forward(float *capped, const void *logits, int64_t is_bf16, float cap, int64_t rows, int64_t width,
                 int64_t threads) {
    PARALLEL_ROWS for (int64_t row = 0; row < rows; row++)
        WITH_PRECISION(is_bf16, cap_row, capped, logits, cap, row * width, (row + 1) * width);
}

INLINE void cap_row_backward(int is_bf16, void *d_logits, const float *d_capped, const void *logits, float cap,
                             int64_t from, int64_t to) {
    float inverse = 1 / cap;
    SIMD for (int64_t i = from; i < to; i++) {
        float tangent = hyperbolic_tangent(inverse * load(is_bf16, logits, i));
        store(is_bf16, d_logits, i, d_capped[i] * (1 - tangent * tangent));
    }
}

void cap_backward(void *d_logits, const float *d_capped, const void *logits, int64_t is_bf16, float cap, int64_t rows,
                  int64_t width, int64_t threads) {
    PARALLEL_ROWS for (int64_t row = 0; row < rows; row++)
        WITH_PRECISION(is_bf16, cap_row_backward, d_logits, d_capped, logits, cap, row * width, (row + 1) * width);
}

/* The loss of each row, and the gradient of their mean. */
void cross_entropy(float *nats, void *d_logits, const void *logits, const int64_t *targets, int64_t is_bf16,
                   int64_t rows, int64_t width, int64_t threads) {
    int64_t row_bytes = width * (is_bf16 ? 2 : 4);
    PARALLEL_ROWS for (int64_t band = 0; band < rows; band += BAND) {
        float *slope = scratch(width);
        for (int64_t row = band; row < least(band + BAND, rows); row++) {
            load_span(is_bf16, slope, logits, row * width, width);
            float top = largest(slope, width), below_top = slope[targets[row]] - top;
            if (row + 1 < rows) prefetch_row(logits, row + 1, row_bytes);
            float sum = exponentiate(slope, slope, top, width);
            nats[row] = logf(sum) - below_top;
            slope[targets[row]] -= sum;
            WITH_PRECISION(is_bf16, store_scaled, d_logits, row * width, slope, 1 / (sum * rows), width);
        }
        free(slope);
    }
}
