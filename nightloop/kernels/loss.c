/* The cross-entropy of logits. */
#include "scalar.h"

/* The loss of each row, and its gradient for the logits. */
void cross_entropy(float *nats, float *slopes, const float *logits, const int64_t *targets, int64_t rows, int64_t width,
                   int64_t threads) {
    PARALLEL_ROWS for (int64_t row = 0; row < rows; row++) {
        const float *own = logits + row * width;
        float *slope = slopes + row * width, top = largest(own, width), sum = 0;
        SIMD_SUM(sum) for (int64_t j = 0; j < width; j++) sum += slope[j] = exponential(own[j] - top);
        float inverse = 1 / sum;
        SIMD for (int64_t j = 0; j < width; j++) slope[j] *= inverse;
        slope[targets[row]] -= 1;
        nats[row] = top - own[targets[row]] + logf(sum);
    }
}
