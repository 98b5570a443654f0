/* The clipping of gradients, all in one call. */
#include "scalar.h"

enum { SPAN = 16384 };

typedef struct {
    float *at;
    int64_t count;
} tensor;

INLINE float sum_of_squares(const float *values, int64_t count) {
    vector sums[4] = {0}; /* several, so that no add waits for the last */
    int64_t i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES)
        for (int part = 0; part < 4; part++) {
            vector next = ((const vector *)(values + i))[part];
            sums[part] += next * next;
        }
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += sums[0][lane] + sums[1][lane] + sums[2][lane] + sums[3][lane];
    for (; i < count; i++) sum += values[i] * values[i];
    return sum;
}

/* As torch's clip_grad_norm_. Gradients that are within the limit are only read. */
void clip_gradients(const tensor *gradients, int64_t n_tensors, float limit, int64_t threads) {
    double squares = 0;
    for (const tensor *own = gradients; own < gradients + n_tensors; own++) {
        int64_t spans = blocks_of(SPAN, own->count);
        float *sums = scratch(spans);
        PARALLEL_ROWS for (int64_t span = 0; span < spans; span++)
            sums[span] = sum_of_squares(own->at + span * SPAN, least(SPAN, own->count - span * SPAN));
        for (int64_t span = 0; span < spans; span++) squares += sums[span];
        free(sums);
    }
    float scale = limit / (sqrt(squares) + 1e-6);
    if (scale >= 1) return;
    for (const tensor *own = gradients; own < gradients + n_tensors; own++)
        PARALLEL_ROWS for (int64_t from = 0; from < own->count; from += SPAN) {
            float *at = own->at;
            int64_t to = least(from + SPAN, own->count);
            SIMD for (int64_t i = from; i < to; i++) at[i] *= scale;
        }
}
