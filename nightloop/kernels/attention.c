/* Causal attention that never forms the whole matrix of scores, and never visits what a block of queries cannot see.
 *
 * q is [batch, queries, heads, width]; k and v are [batch, keys, groups, ...], and the queries belong to the last keys.
 * Scores are held with the queries along the vectors, so the softmax needs no sum across a vector, and a head may have
 * any width. The forward pass keeps each query's log-sum-exp, from which the backward pass recomputes its weights.
 * q, k, v, the output and their gradients are all bf16 or all fp32, and the products are in that precision.
 */
#include "bf16.h"
#include "product.h"

enum { QUERIES = 32, KEYS = 96 };

typedef struct {
    int64_t batch, heads, groups, queries, keys, width, value_width, window;
    int64_t optional, choosers; /* `chosen` is [batch, choosers, queries, optional], over the first keys */
    int64_t is_bf16;
} shape;

/* One block of one head's queries. */
typedef struct {
    const shape *s;
    float *k, *v;      /* [keys, width], [keys, value_width] */
    float *q_rows, *q; /* [QUERIES, width in whole vectors], and its transpose */
    float *scores;     /* [KEYS, QUERIES] */
    const uint8_t *chosen;
    float slope;
    int64_t count, position, optional_end, window_start;
} block;

/* Copies the rows of one head, which has row `first` and every `heads`-th after it. */
static void load_head(const shape *s, float *to, int64_t to_down, const void *from, int64_t first, int64_t heads,
                      int64_t rows, int64_t width) {
    for (int64_t i = 0; i < rows; i++) load_span(s->is_bf16, to + i * to_down, from, (first + i * heads) * width, width);
}

static void store_head(const shape *s, void *to, int64_t first, const float *from, int64_t from_down, int64_t rows,
                       int64_t width) {
    for (int64_t i = 0; i < rows; i++)
        store_span(s->is_bf16, to, (first + i * s->heads) * width, from + i * from_down, width);
}

static block open_head(const shape *s, const void *k, const void *v, const float *slopes, int64_t task) {
    int64_t head = task % s->heads, first = task / s->heads * s->keys * s->groups + head / (s->heads / s->groups);
    int64_t k_down = in_whole_vectors(s->width);
    block b = {s, scratch(s->keys * (s->width + s->value_width) + QUERIES * (k_down + s->width + KEYS + 1))};
    b.v = b.k + s->keys * s->width;
    b.q_rows = b.k + in_whole_vectors(s->keys * (s->width + s->value_width));
    b.q = b.q_rows + QUERIES * k_down;
    b.scores = b.q + s->width * QUERIES;
    b.slope = slopes ? slopes[head] : 0;
    load_head(s, b.k, s->width, k, first, s->groups, s->keys, s->width);
    load_head(s, b.v, s->value_width, v, first, s->groups, s->keys, s->value_width);
    return b;
}

/* Returns the number of its first row, in tensors shaped like q. */
static int64_t open_block(block *b, const void *q, const uint8_t *chosen, int64_t task, int64_t query) {
    const shape *s = b->s;
    int64_t sequence = task / s->heads, head = task % s->heads, row = (sequence * s->queries + query) * s->heads + head;
    b->count = least(QUERIES, s->queries - query), b->position = s->keys - s->queries + query;
    b->window_start = greatest(s->optional, s->window ? b->position + 1 - s->window : 0), b->optional_end = 0;
    if (s->optional) {
        b->chosen = chosen + ((sequence * s->choosers + head % s->choosers) * s->queries + query) * s->optional;
        for (int64_t i = 0; i < b->count; i++)
            for (int64_t key = least(s->optional, b->position + b->count); key > b->optional_end; key--)
                if (b->chosen[i * s->optional + key - 1]) b->optional_end = key;
    }
    int64_t down = in_whole_vectors(s->width);
    if (b->count < QUERIES) memset(b->q_rows, 0, sizeof(float) * QUERIES * down);
    load_head(s, b->q_rows, down, q, row, s->heads, b->count, s->width);
    float scale = 1 / sqrtf(s->width), *rows = b->q_rows;
    SIMD for (int64_t i = 0; i < QUERIES * down; i++) rows[i] *= scale;
    copy_turned(b->q, QUERIES, rows, down, QUERIES, s->width);
    return row;
}

/* Moves `key` past what no query sees, and scores the next keys. Returns how many, which at the end is 0. */
static int64_t next_scores(const block *b, int64_t *key) {
    const shape *s = b->s;
    int optional = *key < b->optional_end;
    if (!optional) *key = greatest(*key, b->window_start);
    int64_t count = least(KEYS, (optional ? b->optional_end : b->position + b->count) - *key);
    if (count <= 0) return 0;
    strided keys = {b->k + *key * s->width, s->width, 1};
    product_in(s->is_bf16, b->scores, QUERIES, keys, b->q, QUERIES, count, QUERIES, s->width, 0);
    int reach = s->window && !optional ? least(s->window, s->keys) : INT32_MAX;
    for (int64_t j = 0; j < count; j++) {
        float *row = b->scores + j * QUERIES, slope = b->slope;
        int distance = b->position - *key - j;
        if (slope || distance < 0 || distance > reach - QUERIES) {
            SIMD for (int i = 0; i < QUERIES; i++)
                row[i] = ((distance + i < 0) | (distance + i >= reach)) ? -INFINITY : row[i] - slope * (distance + i);
        }
    }
    if (optional)
        for (int64_t i = 0; i < b->count; i++)
            for (int64_t j = 0; j < count; j++) {
                static const float penalty[] = {-INFINITY, 0};
                b->scores[j * QUERIES + i] += penalty[b->chosen[i * s->optional + *key + j] != 0];
            }
    return count;
}

void attention_forward(void *out, float *log_sums, const void *q, const void *k, const void *v,
                       const uint8_t *chosen, const float *slopes, const float *sinks, const shape *s,
                       int64_t threads) {
    int64_t wide = s->value_width;
    PARALLEL for (int64_t task = 0; task < s->batch * s->heads; task++) {
        block b = open_head(s, k, v, slopes, task);
        float *read = scratch(2 * wide * QUERIES), *read_rows = read + wide * QUERIES;
        for (int64_t query = 0; query < s->queries; query += QUERIES) {
            int64_t row = open_block(&b, q, chosen, task, query);
            float top[QUERIES], sum[QUERIES], shrink[QUERIES];
            for (int i = 0; i < QUERIES; i++) top[i] = sinks ? sinks[task % s->heads] : -1e30f, sum[i] = sinks != NULL;
            memset(read, 0, sizeof(float) * wide * QUERIES);
            for (int64_t key = 0, count; (count = next_scores(&b, &key)); key += count) {
                float (*scores)[QUERIES] = (void *)b.scores;
                memcpy(shrink, top, sizeof top);
                for (int64_t j = 0; j < count; j++) {
                    SIMD for (int i = 0; i < QUERIES; i++) top[i] = top[i] > scores[j][i] ? top[i] : scores[j][i];
                }
                SIMD for (int i = 0; i < QUERIES; i++) sum[i] *= shrink[i] = exponential(shrink[i] - top[i]);
                for (int64_t j = 0; j < count; j++) {
                    SIMD for (int i = 0; i < QUERIES; i++) sum[i] += scores[j][i] = exponential(scores[j][i] - top[i]);
                }
                for (int64_t c = 0; c < wide; c++) {
                    SIMD for (int i = 0; i < QUERIES; i++) read[c * QUERIES + i] *= shrink[i];
                }
                strided values = {b.v + key * wide, 1, wide};
                product_in(s->is_bf16, read, QUERIES, values, b.scores, QUERIES, wide, QUERIES, count, 1);
            }
            for (int64_t c = 0; c < wide; c++) {
                SIMD for (int i = 0; i < QUERIES; i++) read[c * QUERIES + i] /= sum[i];
            }
            copy_turned(read_rows, wide, read, QUERIES, wide, QUERIES);
            store_head(s, out, row, read_rows, wide, b.count, wide);
            for (int64_t i = 0; i < b.count; i++) log_sums[row + i * s->heads] = top[i] + logf(sum[i]);
        }
        free(read), free(b.k);
    }
}

/* d_k and d_v have an entry for each head, and d_slopes and d_sinks one for each sequence: the caller sums them. */
void attention_backward(void *d_q, void *d_k, void *d_v, float *d_slopes, float *d_sinks, const void *d_out,
                        const void *out, const float *log_sums, const void *q, const void *k, const void *v,
                        const uint8_t *chosen, const float *slopes, const float *sinks, const shape *s,
                        int64_t threads) {
    int64_t width = s->width, wide = s->value_width, k_down = in_whole_vectors(width), v_down = in_whole_vectors(wide);
    float scale = 1 / sqrtf(width);
    PARALLEL for (int64_t task = 0; task < s->batch * s->heads; task++) {
        block b = open_head(s, k, v, slopes, task);
        float *sum_k = scratch(s->keys * (k_down + v_down) + QUERIES * (2 * v_down + width + wide + KEYS));
        float *sum_v = sum_k + s->keys * k_down, *out_rows = sum_v + s->keys * v_down;
        float *d_rows = out_rows + QUERIES * v_down, *sum_q = d_rows + QUERIES * v_down;
        float *d_read = sum_q + QUERIES * width, *d_scores = d_read + QUERIES * wide;
        double d_slope = 0, d_sink = 0;
        for (int64_t query = 0; query < s->queries; query += QUERIES) {
            int64_t row = open_block(&b, q, chosen, task, query);
            load_head(s, out_rows, v_down, out, row, s->heads, b.count, wide);
            load_head(s, d_rows, v_down, d_out, row, s->heads, b.count, wide);
            copy_turned(d_read, QUERIES, d_rows, v_down, QUERIES, wide);
            memset(sum_q, 0, sizeof(float) * width * QUERIES);
            float log_sum[QUERIES] = {0}, mean[QUERIES] = {0};
            for (int64_t i = 0, own = row; i < b.count; i++, own += s->heads) {
                float dot = 0;
                SIMD_SUM(dot) for (int64_t c = i * v_down; c < (i + 1) * v_down; c++) dot += d_rows[c] * out_rows[c];
                log_sum[i] = log_sums[own], mean[i] = dot;
                if (sinks) d_sink -= dot * expf(sinks[task % s->heads] - log_sum[i]);
            }
            for (int64_t key = 0, count; (count = next_scores(&b, &key)); key += count) {
                strided keys = {b.k + key * width, 1, width}, values = {b.v + key * wide, wide, 1};
                product_in(s->is_bf16, d_scores, QUERIES, values, d_read, QUERIES, count, QUERIES, wide, 0);
                for (int64_t j = 0; j < count; j++) {
                    float *weights = b.scores + j * QUERIES, *d = d_scores + j * QUERIES, moment = 0;
                    SIMD for (int i = 0; i < QUERIES; i++) {
                        weights[i] = exponential(weights[i] - log_sum[i]);
                        d[i] = weights[i] * (d[i] - mean[i]);
                    }
                    if (!slopes) continue;
                    int distance = b.position - key - j, rows = b.count;
                    SIMD_SUM(moment) for (int i = 0; i < rows; i++) moment += d[i] * (distance + i);
                    d_slope -= moment;
                }
                strided weights = {b.scores, QUERIES, 1}, d = {d_scores, QUERIES, 1};
                product_in(s->is_bf16, sum_v + key * v_down, v_down, weights, d_rows, v_down, count, v_down, b.count, 1);
                product_in(s->is_bf16, sum_k + key * k_down, k_down, d, b.q_rows, k_down, count, k_down, b.count, 1);
                product_in(s->is_bf16, sum_q, QUERIES, keys, d_scores, QUERIES, width, QUERIES, count, 1);
            }
            SIMD for (int64_t i = 0; i < width * QUERIES; i++) sum_q[i] *= scale;
            copy_turned(b.q, width, sum_q, QUERIES, width, QUERIES); /* the queries' room is free by now */
            store_head(s, d_q, row, b.q, width, b.count, width);
        }
        int64_t first = task / s->heads * s->keys * s->heads + task % s->heads;
        store_head(s, d_k, first, sum_k, k_down, s->keys, width);
        store_head(s, d_v, first, sum_v, v_down, s->keys, wide);
        d_slopes[task] = d_slope, d_sinks[task] = d_sink;
        free(sum_k), free(b.k);
    }
}
