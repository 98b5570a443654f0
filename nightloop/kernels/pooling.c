/* The pooling of blocks of tokens into entries, by a softmax over the block for each channel.
 *
 * Values and scores are [batch, length, projected], and `place` is [rate, projected]. An entry pools `spans` blocks in
 * a row, and takes the next `width` channels of each. Entries are [batch, entries, width].
 */
#include "scalar.h"

typedef struct {
    int64_t batch, length, entries, rate, spans, width;
} shape;

/* Where the channels start that an entry takes from its i-th token. */
INLINE int64_t token_at(int64_t sequence, int64_t entry, int64_t i, const shape *s) {
    return ((sequence * s->length + entry * s->rate + i) * s->spans + i / s->rate) * s->width;
}

/* An entry's softmax, [spans * rate, width]. `totals` is room for one row. */
static void weigh(float *weights, float *totals, const float *scores, const float *place, int64_t sequence,
                  int64_t entry, const shape *s) {
    int64_t width = s->width, tokens = s->spans * s->rate;
    float *tops = totals;
    SIMD for (int64_t j = 0; j < width; j++) tops[j] = -INFINITY;
    for (int64_t i = 0; i < tokens; i++) {
        const float *score = scores + token_at(sequence, entry, i, s);
        const float *bias = place + (i % s->rate * s->spans + i / s->rate) * width;
        SIMD for (int64_t j = 0; j < width; j++) {
            float own = weights[i * width + j] = score[j] + bias[j];
            tops[j] = own > tops[j] ? own : tops[j];
        }
    }
    for (int64_t at = 0; at < tokens * width; at += width) {
        SIMD for (int64_t j = 0; j < width; j++) weights[at + j] = exponential(weights[at + j] - tops[j]);
    }
    memset(totals, 0, sizeof(float) * width);
    for (int64_t at = 0; at < tokens * width; at += width) {
        SIMD for (int64_t j = 0; j < width; j++) totals[j] += weights[at + j];
    }
    for (int64_t at = 0; at < tokens * width; at += width) {
        SIMD for (int64_t j = 0; j < width; j++) weights[at + j] /= totals[j];
    }
}

/* `pooled` comes zeroed. */
void pool_forward(float *pooled, const float *values, const float *scores, const float *place, const shape *s,
                  int64_t threads) {
    int64_t width = s->width, tokens = s->spans * s->rate;
    PARALLEL for (int64_t sequence = 0; sequence < s->batch; sequence++) {
        float *weights = scratch((tokens + 1) * width);
        for (int64_t entry = 0; entry < s->entries; entry++) {
            float *own = pooled + (sequence * s->entries + entry) * width;
            weigh(weights, weights + tokens * width, scores, place, sequence, entry, s);
            for (int64_t i = 0; i < tokens; i++) {
                const float *value = values + token_at(sequence, entry, i, s);
                SIMD for (int64_t j = 0; j < width; j++) own[j] += weights[i * width + j] * value[j];
            }
        }
        free(weights);
    }
}

/* Both gradients come zeroed, as some channels belong to no entry. */
void pool_backward(float *d_values, float *d_scores, const float *d_pooled, const float *pooled, const float *values,
                   const float *scores, const float *place, const shape *s, int64_t threads) {
    int64_t width = s->width, tokens = s->spans * s->rate;
    PARALLEL for (int64_t sequence = 0; sequence < s->batch; sequence++) {
        float *weights = scratch((tokens + 1) * width);
        for (int64_t entry = 0; entry < s->entries; entry++) {
            int64_t own = (sequence * s->entries + entry) * width;
            weigh(weights, weights + tokens * width, scores, place, sequence, entry, s);
            for (int64_t i = 0; i < tokens; i++) {
                int64_t at = token_at(sequence, entry, i, s);
                SIMD for (int64_t j = 0; j < width; j++) {
                    float d_value = d_values[at + j] = d_pooled[own + j] * weights[i * width + j];
                    d_scores[at + j] = d_value * (values[at + j] - pooled[own + j]);
                }
            }
        }
        free(weights);
    }
}
