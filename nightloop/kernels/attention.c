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
#define EACH_QUERY SIMD for (int i = 0; i < QUERIES; i++)

typedef struct {
    int64_t batch, heads, groups, queries, keys, width, value_width, window;
    int64_t optional, choosers; /* `chosen` is [batch, choosers, queries, optional], over the first keys */
    int64_t is_bf16;
} shape;

/* A block's vectors, one for each query, both ways round. */
typedef struct {
    int64_t width, down;
    float *rows;    /* [QUERIES, down], where `down` is the width in whole vectors */
    float *columns; /* [width, QUERIES] */
} panel;

/* One head of one sequence, and the block of its queries that is being worked on. */
typedef struct {
    const shape *s;
    int64_t sequence, head;
    float slope;
    float *k, *v;  /* [keys, width], [keys, value_width] */
    float *scores; /* [KEYS, QUERIES] */

    panel q; /* scaled */
    const uint8_t *chosen;
    int64_t count;    /* of its queries */
    int64_t row;      /* of its first query, in tensors shaped like q */
    int64_t position; /* of its first query, among the keys */
    int64_t optional_end, window_start;
} block;

/* Copies rows of one head into floats. The head has row `first` of the tensor, and every `heads`-th after it. */
static void load_head(const shape *s, float *to, int64_t to_down, const void *from, int64_t first, int64_t heads,
                      int64_t rows, int64_t width) {
    for (int64_t i = 0; i < rows; i++)
        load_span(s->is_bf16, to + i * to_down, from, (first + i * heads) * width, width);
}

static void store_head(const shape *s, void *to, int64_t first, const float *from, int64_t from_down, int64_t rows,
                       int64_t width) {
    for (int64_t i = 0; i < rows; i++)
        store_span(s->is_bf16, to, (first + i * s->heads) * width, from + i * from_down, width);
}

/* The caller frees its `rows`. */
static panel new_panel(int64_t width) {
    int64_t down = in_whole_vectors(width);
    float *room = scratch(QUERIES * (down + width));
    return (panel){.width = width, .down = down, .rows = room, .columns = room + QUERIES * down};
}

static void load_rows(const block *b, panel p, const void *from) {
    load_head(b->s, p.rows, p.down, from, b->row, b->s->heads, b->count, p.width);
    memset(p.rows + b->count * p.down, 0, sizeof(float) * (QUERIES - b->count) * p.down);
}

static void fill_columns(panel p) { copy_turned(p.columns, QUERIES, p.rows, p.down, QUERIES, p.width); }

static void clear_columns(panel p) { memset(p.columns, 0, sizeof(float) * p.width * QUERIES); }

static void store_columns(const block *b, void *to, panel p) {
    copy_turned(p.rows, p.down, p.columns, QUERIES, p.width, QUERIES);
    store_head(b->s, to, b->row, p.rows, p.down, b->count, p.width);
}

INLINE void scale_as_queries(const shape *s, float *entries, int64_t count) {
    float scale = 1 / sqrtf(s->width);
    SIMD for (int64_t i = 0; i < count; i++) entries[i] *= scale;
}

static block open_head(const shape *s, const void *k, const void *v, const float *slopes, int64_t task) {
    block b = {.s = s, .sequence = task / s->heads, .head = task % s->heads, .q = new_panel(s->width)};
    b.slope = slopes ? slopes[b.head] : 0;
    b.scores = scratch(KEYS * QUERIES + s->keys * (s->width + s->value_width));
    b.k = b.scores + KEYS * QUERIES;
    b.v = b.k + s->keys * s->width;

    int64_t group = b.head / (s->heads / s->groups);
    int64_t first = b.sequence * s->keys * s->groups + group;
    load_head(s, b.k, s->width, k, first, s->groups, s->keys, s->width);
    load_head(s, b.v, s->value_width, v, first, s->groups, s->keys, s->value_width);
    return b;
}

static void close_head(block *b) {
    free(b->scores);
    free(b->q.rows);
}

/* One past the last optional key that any query of the block has chosen. */
static int64_t end_of_chosen(const block *b) {
    int64_t optional = b->s->optional, end = 0;
    for (int64_t i = 0; i < b->count; i++)
        for (int64_t key = least(optional, b->position + b->count); key > end; key--)
            if (b->chosen[i * optional + key - 1]) end = key;
    return end;
}

static void open_block(block *b, const void *q, const uint8_t *chosen, int64_t query) {
    const shape *s = b->s;
    b->count = least(QUERIES, s->queries - query);
    b->row = (b->sequence * s->queries + query) * s->heads + b->head;
    b->position = s->keys - s->queries + query;
    b->window_start = greatest(s->optional, s->window ? b->position + 1 - s->window : 0);
    if (s->optional) {
        int64_t chooser = b->sequence * s->choosers + b->head % s->choosers;
        b->chosen = chosen + (chooser * s->queries + query) * s->optional;
        b->optional_end = end_of_chosen(b);
    }
    load_rows(b, b->q, q);
    scale_as_queries(s, b->q.rows, QUERIES * b->q.down);
    fill_columns(b->q);
}

/* Applies the slope, and hides the keys that are later than a query or at least `reach` before it. */
static void mask_by_distance(const block *b, int64_t key, int64_t count, int reach) {
    float slope = b->slope;
    for (int64_t j = 0; j < count; j++) {
        float *scores = b->scores + j * QUERIES;
        int distance = b->position - key - j; /* from the first query */
        int is_seen_by_all = distance >= 0 && distance <= reach - QUERIES;
        if (is_seen_by_all && !slope) continue;
        EACH_QUERY {
            int is_hidden = (distance + i < 0) | (distance + i >= reach);
            scores[i] = is_hidden ? -INFINITY : scores[i] - slope * (distance + i);
        }
    }
}

static void mask_by_choice(const block *b, int64_t key, int64_t count) {
    static const float penalty[] = {-INFINITY, 0};
    for (int64_t i = 0; i < b->count; i++) {
        const uint8_t *chosen = b->chosen + i * b->s->optional + key;
        for (int64_t j = 0; j < count; j++) b->scores[j * QUERIES + i] += penalty[chosen[j] != 0];
    }
}

/* Moves `key` past what no query sees, and scores the next keys. Returns how many, which at the end is 0. */
static int64_t next_scores(const block *b, int64_t *key) {
    const shape *s = b->s;
    int are_optional = *key < b->optional_end;
    if (!are_optional) *key = greatest(*key, b->window_start);
    int64_t end = are_optional ? b->optional_end : b->position + b->count;
    int64_t count = least(KEYS, end - *key);
    if (count <= 0) return 0;

    strided keys = {b->k + *key * s->width, s->width, 1};
    product_in(s->is_bf16, b->scores, QUERIES, keys, b->q.columns, QUERIES, count, QUERIES, s->width, 0);
    mask_by_distance(b, *key, count, s->window && !are_optional ? least(s->window, s->keys) : INT32_MAX);
    if (are_optional) mask_by_choice(b, *key, count);
    return count;
}

/* Each query's softmax so far: its highest score, and the sum of its weights, of which that score's is 1. */
typedef struct {
    float top[QUERIES], sum[QUERIES];
} softmax;

/* Turns the scores of `count` keys into weights. What has been `read` shrinks where they raise a query's top. */
static void weigh(softmax *so_far, float (*scores)[QUERIES], int64_t count, panel read) {
    float top[QUERIES], sum[QUERIES], shrink[QUERIES];
    memcpy(top, so_far->top, sizeof top);
    for (int64_t j = 0; j < count; j++) {
        EACH_QUERY top[i] = top[i] > scores[j][i] ? top[i] : scores[j][i];
    }
    EACH_QUERY {
        shrink[i] = exponential(so_far->top[i] - top[i]);
        sum[i] = shrink[i] * so_far->sum[i];
    }
    for (int64_t j = 0; j < count; j++) {
        EACH_QUERY sum[i] += scores[j][i] = exponential(scores[j][i] - top[i]);
    }
    for (int64_t c = 0; c < read.width; c++) {
        EACH_QUERY read.columns[c * QUERIES + i] *= shrink[i];
    }
    memcpy(so_far->top, top, sizeof top);
    memcpy(so_far->sum, sum, sizeof sum);
}

/* Leaves the block's outputs in the columns of `read`. */
static softmax read_values(const block *b, const float *sinks, panel read) {
    softmax so_far;
    EACH_QUERY {
        so_far.top[i] = sinks ? sinks[b->head] : -1e30f;
        so_far.sum[i] = sinks ? 1 : 0;
    }
    clear_columns(read);
    for (int64_t key = 0, count; (count = next_scores(b, &key)); key += count) {
        weigh(&so_far, (void *)b->scores, count, read);
        strided values = {b->v + key * read.width, 1, read.width};
        product_in(b->s->is_bf16, read.columns, QUERIES, values, b->scores, QUERIES, read.width, QUERIES, count, 1);
    }
    for (int64_t c = 0; c < read.width; c++) {
        EACH_QUERY read.columns[c * QUERIES + i] /= so_far.sum[i];
    }
    return so_far;
}

void attention_forward(void *out, float *log_sums, const void *q, const void *k, const void *v, const uint8_t *chosen,
                       const float *slopes, const float *sinks, const shape *s, int64_t threads) {
    PARALLEL for (int64_t task = 0; task < s->batch * s->heads; task++) {
        block b = open_head(s, k, v, slopes, task);
        panel read = new_panel(s->value_width);
        for (int64_t query = 0; query < s->queries; query += QUERIES) {
            open_block(&b, q, chosen, query);
            softmax whole = read_values(&b, sinks, read);
            store_columns(&b, out, read);
            for (int64_t i = 0; i < b.count; i++) log_sums[b.row + i * s->heads] = whole.top[i] + logf(whole.sum[i]);
        }
        free(read.rows);
        close_head(&b);
    }
}

/* What the backward pass holds for one head. */
typedef struct {
    float *d_k, *d_v; /* [keys, d_q.down], [keys, d_out.down] */
    double d_slope, d_sink;

    panel out, d_out, d_q; /* of the block */
    float *d_scores;       /* [KEYS, QUERIES] */
    float log_sum[QUERIES];
    float mean[QUERIES]; /* of the gradients of a query's weights, under those weights */
} gradients;

static gradients new_gradients(const shape *s) {
    gradients g = {.out = new_panel(s->value_width), .d_out = new_panel(s->value_width), .d_q = new_panel(s->width)};
    g.d_scores = scratch(KEYS * QUERIES + s->keys * (g.d_q.down + g.d_out.down));
    g.d_k = g.d_scores + KEYS * QUERIES;
    g.d_v = g.d_k + s->keys * g.d_q.down;
    return g;
}

static void free_gradients(gradients *g) {
    free(g->d_scores);
    free(g->out.rows);
    free(g->d_out.rows);
    free(g->d_q.rows);
}

/* Loads what the forward pass gave for the block, and the gradient of that. */
static void load_outputs(const block *b, gradients *g, const void *d_out, const void *out, const float *log_sums) {
    load_rows(b, g->out, out);
    load_rows(b, g->d_out, d_out);
    fill_columns(g->d_out);
    for (int64_t i = 0; i < QUERIES; i++) {
        const float *own = g->out.rows + i * g->out.down, *d_own = g->d_out.rows + i * g->out.down;
        float dot = 0;
        SIMD_SUM(dot) for (int64_t c = 0; c < g->out.down; c++) dot += d_own[c] * own[c];
        g->mean[i] = dot;
        g->log_sum[i] = i < b->count ? log_sums[b->row + i * b->s->heads] : 0;
    }
}

/* Turns the scores of `count` keys into weights again, and the weights' gradients into those of the scores. */
static void through_softmax(float *restrict scores, float *restrict d_scores, const gradients *g, int64_t count) {
    for (int64_t j = 0; j < count; j++) {
        float *weights = scores + j * QUERIES, *d = d_scores + j * QUERIES;
        EACH_QUERY {
            weights[i] = exponential(weights[i] - g->log_sum[i]);
            d[i] = weights[i] * (d[i] - g->mean[i]);
        }
    }
}

static void add_slopes_gradient(const block *b, gradients *g, int64_t key, int64_t count) {
    for (int64_t j = 0; j < count; j++) {
        const float *d = g->d_scores + j * QUERIES;
        int distance = b->position - key - j, queries = b->count;
        float moment = 0;
        SIMD_SUM(moment) for (int i = 0; i < queries; i++) moment += d[i] * (distance + i);
        g->d_slope -= moment;
    }
}

/* Adds to the gradients what comes of the `count` keys that have just been scored. */
static void through_keys(const block *b, gradients *g, int64_t key, int64_t count) {
    int is_bf16 = b->s->is_bf16;
    panel d_q = g->d_q, d_out = g->d_out;
    strided values = {b->v + key * d_out.width, d_out.width, 1};
    product_in(is_bf16, g->d_scores, QUERIES, values, d_out.columns, QUERIES, count, QUERIES, d_out.width, 0);
    through_softmax(b->scores, g->d_scores, g, count);

    strided weights = {b->scores, QUERIES, 1};
    strided d_scores = {g->d_scores, QUERIES, 1};
    strided keys = {b->k + key * d_q.width, 1, d_q.width};
    float *d_k = g->d_k + key * d_q.down, *d_v = g->d_v + key * d_out.down;
    product_in(is_bf16, d_v, d_out.down, weights, d_out.rows, d_out.down, count, d_out.down, b->count, 1);
    product_in(is_bf16, d_k, d_q.down, d_scores, b->q.rows, d_q.down, count, d_q.down, b->count, 1);
    product_in(is_bf16, d_q.columns, QUERIES, keys, g->d_scores, QUERIES, d_q.width, QUERIES, count, 1);
}

/* d_k and d_v have an entry for each head, and d_slopes and d_sinks one for each sequence: the caller sums them. */
void attention_backward(void *d_q, void *d_k, void *d_v, float *d_slopes, float *d_sinks, const void *d_out,
                        const void *out, const float *log_sums, const void *q, const void *k, const void *v,
                        const uint8_t *chosen, const float *slopes, const float *sinks, const shape *s,
                        int64_t threads) {
    PARALLEL for (int64_t task = 0; task < s->batch * s->heads; task++) {
        block b = open_head(s, k, v, slopes, task);
        gradients g = new_gradients(s);
        for (int64_t query = 0; query < s->queries; query += QUERIES) {
            open_block(&b, q, chosen, query);
            load_outputs(&b, &g, d_out, out, log_sums);
            if (sinks)
                for (int64_t i = 0; i < b.count; i++) g.d_sink -= g.mean[i] * expf(sinks[b.head] - g.log_sum[i]);

            clear_columns(g.d_q);
            for (int64_t key = 0, count; (count = next_scores(&b, &key)); key += count) {
                through_keys(&b, &g, key, count);
                if (slopes) add_slopes_gradient(&b, &g, key, count);
            }
            scale_as_queries(s, g.d_q.columns, s->width * QUERIES);
            store_columns(&b, d_q, g.d_q);
        }
        int64_t first_key = b.sequence * s->keys * s->heads + b.head;
        store_head(s, d_k, first_key, g.d_k, g.d_q.down, s->keys, s->width);
        store_head(s, d_v, first_key, g.d_v, g.d_out.down, s->keys, s->value_width);
        d_slopes[task] = g.d_slope;
        d_sinks[task] = g.d_sink;
        free_gradients(&g);
        close_head(&b);
    }
}
