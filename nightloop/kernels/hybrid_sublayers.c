/* A sublayer is x += mix(rms(x + offset) W_in^T) W_out^T, where `mix` is attention or the Kenyon cells.
 *
 * The way back leaves the gradient at each product's output, so that the weights' gradients can be taken for all
 * chunks at once.
 */
#include "hybrid_sublayers.h"

#include "best.h"
#include "bf16.h"

INLINE int64_t inner_of(const sublayer *s) { return s->into.rows; }
INLINE int64_t mixed_width_of(const sublayer *s) { return s->out.columns; }

/* RoPE on the queries and keys in `hidden`, or its inverse. */
static void turn_heads(float *hidden, const sublayer *s, span at, float direction) {
    int64_t c = mixed_width_of(s) / s->heads, n = s->pairs;
    for (int64_t t = 0; t < at.count; t++)
        for (int64_t head = 0; head < 2 * s->heads; head++) {
            float *first = hidden + t * inner_of(s) + head * c, *second = first + n;
            const float *cos = s->cos + (at.first + t) * n, *sin = s->sin + (at.first + t) * n;
            SIMD EACH_CELL {
                float a = first[i], b = second[i];
                first[i] = a * cos[i] - direction * b * sin[i];
                second[i] = b * cos[i] + direction * a * sin[i];
            }
        }
}

/* One head's keys and values. The values are packed as they are on the way there, and turned on the way back. */
typedef struct {
    packed keys_turned, keys, values;
} past;

static past past_of(const sublayer *s, int64_t b, int64_t head) {
    int64_t width = mixed_width_of(s), c = width / s->heads;
    packed keys = {
        .source = s->hidden + b * s->length * inner_of(s) + width + head * c,
        .down = inner_of(s),
        .rows = s->length,
        .columns = c,
        .is_bf16 = s->into.is_bf16,
        .room = s->head_rooms + 3 * (b * s->heads + head) * s->head_room,
    };
    past own = {keys, keys, keys};
    own.keys.room += s->head_room;
    own.values.room += 2 * s->head_room;
    own.values.source += width;
    return own;
}

/* One head's scores, in whole vectors. Those of later keys are minus infinity. */
static void score(rows_at scores, rows_at queries, const past *own, span at) {
    int64_t n = in_whole_vectors(at.first + at.count);
    times_turned(scores, queries, at.count, &own->keys_turned, n, 0);
    for (int64_t t = 0; t < at.count; t++) {
        float *row = scores.at + t * scores.down;
        int32_t last = at.first + t;
        SIMD for (int32_t i = last - last % LANES; i < (int32_t)n; i++) row[i] = i > last ? -INFINITY : row[i];
    }
}

static void attend(const sublayer *s, span at, float *room) {
    int64_t inner = inner_of(s), width = mixed_width_of(s), c = width / s->heads;
    int64_t seen = at.first + at.count, n = in_whole_vectors(seen);
    float *hidden = s->hidden + at.row * inner, *tops = room, *sums = room + at.count;
    rows_at weights = {room + in_whole_vectors(2 * at.count), s->stride};
    turn_heads(hidden, s, at, 1);
    for (int64_t head = 0; head < s->heads; head++) {
        past own = past_of(s, at.b, head);
        pack_turned(&own.keys_turned, at.first, seen);
        pack(&own.values, at.first, seen);
        score(weights, (rows_at){hidden + head * c, inner}, &own, at);
        for (int64_t t = 0; t < at.count; t++) tops[t] = largest(weights.at + t * weights.down, n);
        for (int64_t t = 0; t < at.count; t++) {
            float *weight = weights.at + t * weights.down, top = tops[t], sum = 0;
            SIMD_SUM(sum) EACH_CELL sum += weight[i] = exponential(weight[i] - top);
            sums[t] = sum;
        }
        rows_at heard = {s->mixed + at.row * width + head * c, width};
        times(heard, weights, at.count, &own.values, seen, 0);
        for (int64_t t = 0; t < at.count; t++) {
            float share = 1 / sums[t];
            SIMD for (int64_t i = 0; i < c; i++) heard.at[t * width + i] *= share;
            s->log_sums[(at.row + t) * s->heads + head] = tops[t] + logf(sums[t]);
        }
    }
}

/* Turns one token's scores into its weights, and the weights' gradients into the scores'. */
INLINE void through_softmax(float *restrict d, float *restrict scores, float log_sum, int64_t n) {
    float along = 0;
    SIMD_SUM(along) EACH_CELL {
        scores[i] = exponential(scores[i] - log_sum);
        along += scores[i] * d[i];
    }
    SIMD EACH_CELL d[i] = scores[i] * (d[i] - along);
}

/* Later chunks have been here already, so this completes the gradients of the chunk's own keys and values. */
static void through_attention(float *d_hidden, float *d_mixed, const sublayer *s, span at, float *room) {
    int64_t inner = inner_of(s), width = mixed_width_of(s), c = width / s->heads, seen = at.first + at.count;
    int64_t n = in_whole_vectors(seen), is_bf16 = s->into.is_bf16;
    rows_at weights = {room, s->stride}, d_scores = {room + at.count * s->stride, s->stride};
    for (int64_t head = 0; head < s->heads; head++) {
        past own = past_of(s, at.b, head);
        float *d_keys = s->d_cache + 2 * (at.b * s->heads + head) * s->length * c, *d_values = d_keys + s->length * c;
        if (seen == s->length) { /* the way back begins */
            pack(&own.keys, 0, seen);
            memset(own.values.room, 0, s->head_room * sizeof(float)); /* a weight of 0 would not cancel a stray NaN */
            pack_turned(&own.values, 0, seen);
        }
        rows_at queries = {s->hidden + at.row * inner + head * c, inner}, d_heard = {d_mixed + head * c, width};
        score(weights, queries, &own, at);
        times_turned(d_scores, d_heard, at.count, &own.values, n, 0);
        for (int64_t t = 0; t < at.count; t++) {
            float log_sum = s->log_sums[(at.row + t) * s->heads + head];
            through_softmax(d_scores.at + t * s->stride, weights.at + t * s->stride, log_sum, n);
        }
        times((rows_at){d_hidden + head * c, inner}, d_scores, at.count, &own.keys, seen, 0);
        product_in(is_bf16, d_keys, c, (strided){d_scores.at, 1, s->stride}, queries.at, inner, seen, c, at.count, 1);
        product_in(is_bf16, d_values, c, (strided){weights.at, 1, s->stride}, d_heard.at, width, seen, c, at.count, 1);
        copy_rows(d_hidden + width + head * c, inner, d_keys + at.first * c, c, at.count, c);
        copy_rows(d_hidden + 2 * width + head * c, inner, d_values + at.first * c, c, at.count, c);
    }
    turn_heads(d_hidden, s, at, -1);
}

/* One token's currents after APL's inhibition. `unit` is a copy of its row of `hidden`, which this normalises. */
typedef struct {
    float scale, excitation;
} inhibited;

static inhibited inhibit(float *restrict currents, float *restrict unit, const sublayer *s, int64_t row) {
    int64_t n = s->cells;
    const float *gain = s->vectors, *inhibition = gain + inner_of(s);
    memcpy(unit, s->hidden + row * inner_of(s), n * sizeof(float));
    float scale = to_unit_rms(unit, n), sum = 0;
    SIMD_SUM(sum) EACH_CELL {
        currents[i] = unit[i] * gain[i];
        sum += currents[i] < 0 ? 0 : currents[i];
    }
    add_to(currents, inhibition, -sum / n, n);
    return (inhibited){scale, sum / n};
}

INLINE void excite(int cells, const sublayer *s, span at, float *room) {
    int64_t n = s->cells, inner = inner_of(s);
    float *currents = room + inner, leak = s->vectors[2 * inner];
    uint8_t *won = s->won + at.row * n;
    for (int64_t t = 0; t < at.count; t++) inhibit(currents + t * n, room, s, at.row + t);
    mark_best(won, currents, &s->winners, at.count, 1, n, 1);
    for (int64_t t = 0; t < at.count; t++, won += n, currents += n) {
        float *restrict activity = s->mixed + (at.row + t) * inner;
        SIMD EACH_CELL activity[i] = activity_at(cells, currents[i], leak) * won[i];
        memset(activity + n, 0, (inner - n) * sizeof(float));
    }
}

INLINE void through_kenyon_cells(int cells, float *d, float *d_mixed, const sublayer *s, span at, float *room) {
    int64_t n = s->cells, inner = inner_of(s);
    const float *gain = s->vectors, *inhibition = gain + inner, leak = s->vectors[2 * inner];
    float *d_gain = s->d_vectors + at.b * 3 * inner, *d_inhibition = d_gain + inner;
    float *currents = room, *unit = room + inner;
    for (int64_t row = at.row; row < at.row + at.count; row++, d_mixed += inner, d += inner) {
        inhibited noted = inhibit(currents, unit, s, row);
        const uint8_t *won = s->won + row * n;
        const float *activity = s->mixed + row * inner;
        float d_excitation = 0, d_leak = 0;
        SIMD EACH_CELL d_mixed[i] *= won[i];
        SIMD_SUM(d_leak, d_excitation) EACH_CELL {
            d_leak += through_cell(cells, d_mixed[i], activity[i], currents[i], leak).leak;
            d[i] = through_cell(cells, d_mixed[i], activity[i], currents[i], leak).level;
            d_inhibition[i] -= noted.excitation * d[i];
            d_excitation -= d[i] * inhibition[i];
        }
        d_gain[2 * inner] += d_leak;
        SIMD EACH_CELL {
            float d_normed = d[i] + (unit[i] * gain[i] > 0 ? d_excitation / n : 0);
            d_gain[i] += d_normed * unit[i];
            d[i] = d_normed * gain[i];
        }
        through_unit_rms(d, unit, noted.scale, n);
        memset(d + n, 0, (inner - n) * sizeof(float));
    }
}

void sublayer_forward(float *x, const float *offset, const sublayer *s, span at, float *room) {
    int64_t d = s->into.columns, inner = inner_of(s), width = mixed_width_of(s);
    float *normed = memcpy(s->normed + at.row * d, x, at.count * d * sizeof(float));
    for (int64_t t = 0; t < at.count; t++) {
        add_to(normed + t * d, offset, 1, d);
        s->scales[at.row + t] = to_unit_rms(normed + t * d, d);
    }
    times_turned((rows_at){s->hidden + at.row * inner, inner}, (rows_at){normed, d}, at.count, &s->into, inner, 0);
    if (s->kind == ATTENTION) attend(s, at, room);
    else if (s->is_spiking) excite(SPIKING_CELLS, s, at, room);
    else excite(RATE_CELLS, s, at, room);
    times_turned((rows_at){x, d}, (rows_at){s->mixed + at.row * width, width}, at.count, &s->out, d, 1);
}

/* What was kept for the way back has long left the cache, and would be missed one token at a time. */
INLINE void fetch_kept(const float *array, int64_t width, span at) {
    enum { CACHE_LINE = 16 };
    for (int64_t i = 0; i < at.count * width; i += CACHE_LINE) __builtin_prefetch(array + at.row * width + i);
}

void sublayer_backward(float *d_x, float *d_offset, const sublayer *s, span at, float *room) {
    int64_t d = s->into.columns, inner = inner_of(s), width = mixed_width_of(s);
    fetch_kept(s->hidden, inner, at);
    fetch_kept(s->normed, d, at);
    float *d_hidden = room, *d_mixed = d_hidden + at.count * inner, *rest = d_mixed + at.count * width;
    store_span(s->out.is_bf16, s->d_output, at.row * d, d_x, at.count * d);
    times((rows_at){d_mixed, width}, (rows_at){d_x, d}, at.count, &s->out, d, 0);
    if (s->kind == ATTENTION) through_attention(d_hidden, d_mixed, s, at, rest);
    else if (s->is_spiking) through_kenyon_cells(SPIKING_CELLS, d_hidden, d_mixed, s, at, rest);
    else through_kenyon_cells(RATE_CELLS, d_hidden, d_mixed, s, at, rest);
    store_span(s->into.is_bf16, s->d_hidden, at.row * inner, d_hidden, at.count * inner);

    float *d_normed = rest;
    times((rows_at){d_normed, d}, (rows_at){d_hidden, inner}, at.count, &s->into, inner, 0);
    for (int64_t t = 0; t < at.count; t++) {
        through_unit_rms(d_normed + t * d, s->normed + (at.row + t) * d, s->scales[at.row + t], d);
        add_to(d_x + t * d, d_normed + t * d, 1, d);
        add_to(d_offset, d_normed + t * d, 1, d);
    }
}
