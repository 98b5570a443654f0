/* DeepSeek V4's indexer: its scores, and the loss that teaches it. No head's matches are ever held whole.
 *
 * Queries are [batch, length, heads, width]. What they are matched with comes `turned`, [batch, width, pitch], where
 * the pitch is the `count` of entries in whole vectors. Scores are [batch, length, count].
 */
#include "product.h"
#include "rows.h"

enum { QUERIES = 32 };

typedef struct {
    int64_t batch, length, heads, width, count, pitch;
} shape;

/* matches [rows, heads, pitch], of the queries from row `first` on with their sequence's entries. */
static void match(float *matches, const float *q, const float *turned, const shape *s, int64_t first, int64_t rows) {
    strided queries = {q + first * s->heads * s->width, s->width, 1};
    const float *entries = turned + first / s->length * s->width * s->pitch;
    product(matches, s->pitch, queries, entries, s->pitch, rows * s->heads, s->pitch, s->width, 0);
}

/* `mix` is [batch, length, heads]. */
void index_forward(float *scores, const float *q, const float *turned, const float *mix, const shape *s,
                   int64_t threads) {
    int64_t heads = s->heads, count = s->count, pitch = s->pitch;
    PARALLEL for (int64_t sequence = 0; sequence < s->batch; sequence++) {
        float *matches = scratch(QUERIES * heads * pitch);
        int64_t end = (sequence + 1) * s->length;
        for (int64_t first = sequence * s->length; first < end; first += QUERIES) {
            int64_t rows = least(QUERIES, end - first);
            match(matches, q, turned, s, first, rows);
            memset(scores + first * count, 0, sizeof(float) * rows * count);
            for (int64_t i = 0; i < rows * heads; i++) {
                float *own = scores + (first + i / heads) * count, weight = mix[first * heads + i];
                const float *row = matches + i * pitch;
                SIMD for (int64_t j = 0; j < count; j++) own[j] += weight * (row[j] < 0 ? 0 : row[j]);
            }
        }
        free(matches);
    }
}

/* `keys` is [batch, pitch, width], and the width is whole vectors. d_turned comes zeroed. */
void index_backward(float *d_q, float *d_turned, float *d_mix, const float *d_scores, const float *keys, const float *q,
                    const float *turned, const float *mix, const shape *s, int64_t threads) {
    int64_t heads = s->heads, width = s->width, count = s->count, pitch = s->pitch;
    PARALLEL for (int64_t sequence = 0; sequence < s->batch; sequence++) {
        float *matches = scratch(QUERIES * heads * pitch);
        int64_t end = (sequence + 1) * s->length, own_keys = sequence * pitch * width;
        for (int64_t first = sequence * s->length; first < end; first += QUERIES) {
            int64_t rows = least(QUERIES, end - first), own_queries = first * heads * width;
            match(matches, q, turned, s, first, rows);
            for (int64_t i = 0; i < rows * heads; i++) { /* each match gives way to its gradient */
                const float *d = d_scores + (first + i / heads) * count, weight = mix[first * heads + i];
                float *row = matches + i * pitch, d_weight = 0;
                SIMD_SUM(d_weight) for (int64_t j = 0; j < count; j++) {
                    float d_own = d[j], passed = row[j] > 0 ? d_own : 0;
                    d_weight += passed * row[j];
                    row[j] = passed * weight;
                }
                d_mix[first * heads + i] = d_weight;
            }
            strided d_matches = {matches, pitch, 1}, queries = {q + own_queries, 1, width};
            product(d_q + own_queries, width, d_matches, keys + own_keys, width, rows * heads, width, count, 0);
            product(d_turned + own_keys, pitch, queries, matches, pitch, width, pitch, rows * heads, 1);
        }
        free(matches);
    }
}

/* The number of entries up to the last visible one, in whole vectors. */
static int64_t reach_of(const uint8_t *visible, int64_t count) {
    int32_t reach = 0;
    PRAGMA(omp simd reduction(max : reach)) for (int32_t j = 0; j < (int32_t)count; j++) {
        int32_t own = visible[j] ? j + 1 : 0;
        reach = own > reach ? own : reach;
    }
    return in_whole_vectors(reach);
}

/* The softmax of logits + mask. Returns the logarithm of its denominator. */
INLINE float softmax(float *weights, const float *logits, const float *mask, int64_t count) {
    SIMD for (int64_t j = 0; j < count; j++) weights[j] = logits[j] + mask[j];
    float top = largest(weights, count);
    float sum = exponentiate(weights, weights, top, count);
    float inverse = 1 / sum;
    SIMD for (int64_t j = 0; j < count; j++) weights[j] *= inverse;
    return top + logf(sum);
}

/* For each query, the heads' mean attention, and the log-sum-exp and softmax of its scores, over what is visible.
 * All three come zeroed, and stay so where nothing is. */
void index_lesson(float *attention, float *predicted, float *log_sums, const float *scores, const uint8_t *visible,
                  const float *q, const float *turned, const shape *s, int64_t threads) {
    int64_t heads = s->heads, count = s->count, pitch = s->pitch;
    PARALLEL for (int64_t sequence = 0; sequence < s->batch; sequence++) {
        float *matches = scratch((QUERIES * heads + 1) * pitch), *mask = matches + QUERIES * heads * pitch;
        int64_t end = (sequence + 1) * s->length;
        for (int64_t first = sequence * s->length; first < end; first += QUERIES) {
            int64_t rows = least(QUERIES, end - first);
            match(matches, q, turned, s, first, rows);
            for (int64_t row = first; row < first + rows; row++) {
                int64_t at = row * count, reach = least(count, reach_of(visible + at, count));
                if (!reach) continue;
                SIMD for (int64_t j = 0; j < reach; j++) mask[j] = visible[at + j] ? 0 : -INFINITY;
                for (int64_t head = 0; head < heads; head++) {
                    float *weights = matches + ((row - first) * heads + head) * pitch, share = 1.0f / heads;
                    softmax(weights, weights, mask, reach);
                    SIMD for (int64_t j = 0; j < reach; j++) attention[at + j] += share * weights[j];
                }
                log_sums[row] = softmax(predicted + at, scores + at, mask, reach);
            }
        }
        free(matches);
    }
}
