/* The clipping of gradients, all in one call. AdamW is left to torch: it waits for memory, and C is no quicker. */
#include "rows.h"

enum { SPAN = 16384 };

typedef struct {
    float *at;
    int64_t count;
} tensor;

/* As torch's clip_grad_norm_. Gradients that are within the limit are only read. */
void clip_gradients(const tensor *gradients, int64_t n_tensors, float limit, int64_t threads) {
    double squares = 0;
    for (const tensor *own = gradients; own < gradients + n_tensors; own++) {
        int64_t spans = blocks_of(SPAN, own->count);
        float *sums = scratch(spans);
        PARALLEL_ROWS for (int64_t span = 0; span < spans; span++) {
            const float *at = own->at + span * SPAN;
            sums[span] = dot_product(at, at, least(SPAN, own->count - span * SPAN));
        }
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
