/* One chunk of tokens through all the sublayers of a hybrid, and back. hybrid.py says why, and runs the brain.
 *
 * A sublayer is x += mix(rms(x + offset) W_in^T) W_out^T, where `mix` is attention or the Kenyon cells. The way back
 * leaves the gradient at each product's output, so that the weights' gradients can be taken for all chunks at once.
 * Each row of the batch is a task of its own.
 */
#include "neurons.h"
#include "product.h"

#define EPSILON 1e-5f

enum { ATTENTION, KENYON_CELLS };

/* In arrays for all tokens, a row is [batch, length]. Every width is whole vectors. */
typedef struct {
    int64_t kind, inner, mixed_width;
    const float *in, *in_turned, *out, *out_turned; /* [inner, d], [d, inner], [d, mixed_width], [mixed_width, d] */
    float *normed, *scales, *hidden, *mixed, *d_hidden, *d_output;

    int64_t heads, pairs, stride;
    const float *cos, *sin; /* [length, pairs] */
    float *cache, *turned, *d_cache; /* keys, then values: [batch, heads, 2, length, c]; `turned` ends in [c, stride] */

    int64_t cells, winners, is_spiking;
    const float *vectors; /* [3, inner]: each cell's gain and inhibition, and then the leak */
    float *d_vectors;     /* [batch, 3, inner] */
    uint8_t *won;
} sublayer;

typedef struct {
    int64_t batch, length, width, chunk, sublayers, room;
} stack_shape;

/* The tokens [first, first + count) of row b. `row` is the first one's row in arrays for all tokens. */
typedef struct {
    int64_t b, first, count, row;
} span;

void mark_best(uint8_t *best, const float *scores, const int64_t *counts, int64_t rows, int64_t period, int64_t width,
               int64_t threads);

/* c [rows, columns] = a [rows, depth] b [depth, columns], all without gaps. */
static void multiply(float *c, const float *a, const float *b, int64_t rows, int64_t columns, int64_t depth, int add) {
    product(c, columns, (strided){a, depth, 1}, b, columns, rows, columns, depth, add);
}

static float mean_of(const float *x, int64_t n) {
    float sum = 0;
    SIMD_SUM(sum) EACH_CELL sum += x[i];
    return sum / n;
}

/* Scales x to a root mean square of 1, and returns the factor. */
static float to_unit_rms(float *x, int64_t n) {
    float squares = 0;
    SIMD_SUM(squares) EACH_CELL squares += x[i] * x[i];
    float scale = 1 / sqrtf(squares / n + EPSILON);
    SIMD EACH_CELL x[i] *= scale;
    return scale;
}

static void through_unit_rms(float *restrict d, const float *restrict unit, float scale, int64_t n) {
    float along = 0;
    SIMD_SUM(along) EACH_CELL along += d[i] * unit[i];
    SIMD EACH_CELL d[i] = scale * (d[i] - along / n * unit[i]);
}

static void add_to(float *restrict sum, const float *restrict x, float factor, int64_t n) {
    SIMD EACH_CELL sum[i] += factor * x[i];
}

/* RoPE on the queries and keys in `hidden`, or its inverse. */
static void turn_heads(float *hidden, const sublayer *s, span at, float direction) {
    int64_t c = s->mixed_width / s->heads;
    for (int64_t t = 0; t < at.count; t++)
        for (int64_t head = 0; head < 2 * s->heads; head++) {
            float *first = hidden + t * s->inner + head * c, *second = first + s->pairs;
            const float *cos = s->cos + (at.first + t) * s->pairs, *sin = s->sin + (at.first + t) * s->pairs;
            SIMD for (int64_t i = 0; i < s->pairs; i++) {
                float a = first[i], b = second[i];
                first[i] = a * cos[i] - direction * b * sin[i];
                second[i] = b * cos[i] + direction * a * sin[i];
            }
        }
}

/* One head's attention weights, [count, stride]. Those of later keys are 0. */
static void weigh(float *weights, const float *q, const float *keys_turned, const sublayer *s, span at) {
    int64_t n = in_whole_vectors(at.first + at.count), c = s->mixed_width / s->heads;
    product(weights, s->stride, (strided){q, s->inner, 1}, keys_turned, s->stride, at.count, n, c, 0);
    for (int64_t t = 0; t < at.count; t++, weights += s->stride) {
        for (int64_t later = at.first + t + 1; later < n; later++) weights[later] = -INFINITY;
        float top = largest(weights, n), sum = 0;
        SIMD_SUM(sum) EACH_CELL sum += weights[i] = exponential(weights[i] - top);
        float share = 1 / sum;
        SIMD EACH_CELL weights[i] *= share;
    }
}

static void attend(const sublayer *s, span at, int64_t length, float *weights) {
    int64_t width = s->mixed_width, c = width / s->heads;
    float *hidden = s->hidden + at.row * s->inner;
    turn_heads(hidden, s, at, 1);
    for (int64_t head = 0; head < s->heads; head++) {
        int64_t own = 2 * (at.b * s->heads + head);
        for (int part = 0; part < 2; part++) {
            const float *fresh = hidden + (1 + part) * width + head * c;
            copy_rows(s->cache + ((own + part) * length + at.first) * c, c, fresh, s->inner, at.count, c);
            copy_turned(s->turned + (own + part) * c * s->stride + at.first, s->stride, fresh, s->inner, at.count, c);
        }
        weigh(weights, hidden + head * c, s->turned + own * c * s->stride, s, at);
        const float *values = s->cache + (own + 1) * length * c;
        float *heard = s->mixed + at.row * width + head * c;
        product(heard, width, (strided){weights, s->stride, 1}, values, c, at.count, c, at.first + at.count, 0);
    }
}

/* Later chunks have been here already, so this completes the gradients of the chunk's own keys and values. */
static void through_attention(const sublayer *s, span at, int64_t length, const float *d_mixed, float *weights) {
    int64_t width = s->mixed_width, c = width / s->heads, seen = at.first + at.count, n = in_whole_vectors(seen);
    float *d_hidden = s->d_hidden + at.row * s->inner, *d_scores = weights + at.count * s->stride;
    for (int64_t head = 0; head < s->heads; head++) {
        int64_t own = 2 * (at.b * s->heads + head);
        const float *q = s->hidden + at.row * s->inner + head * c, *d_heard = d_mixed + head * c;
        const float *keys_turned = s->turned + own * c * s->stride, *values_turned = keys_turned + c * s->stride;
        float *d_keys = s->d_cache + own * length * c, *d_values = d_keys + length * c;
        weigh(weights, q, keys_turned, s, at);
        product(d_scores, s->stride, (strided){d_heard, width, 1}, values_turned, s->stride, at.count, n, c, 0);
        for (int64_t t = 0; t < at.count; t++) {
            float *d = d_scores + t * s->stride, *weight = weights + t * s->stride, along = 0;
            SIMD_SUM(along) EACH_CELL along += d[i] * weight[i];
            SIMD EACH_CELL d[i] = weight[i] * (d[i] - along);
        }
        const float *keys = s->cache + own * length * c;
        product(d_hidden + head * c, s->inner, (strided){d_scores, s->stride, 1}, keys, c, at.count, c, seen, 0);
        product(d_keys, c, (strided){d_scores, 1, s->stride}, q, s->inner, seen, c, at.count, 1);
        product(d_values, c, (strided){weights, 1, s->stride}, d_heard, width, seen, c, at.count, 1);
        copy_rows(d_hidden + width + head * c, s->inner, d_keys + at.first * c, c, at.count, c);
        copy_rows(d_hidden + 2 * width + head * c, s->inner, d_values + at.first * c, c, at.count, c);
    }
    turn_heads(d_hidden, s, at, -1);
}

/* One token's currents after APL's inhibition. `unit` is a copy of its row of `hidden`, which this normalises. */
typedef struct {
    float scale, excitation;
} inhibited;

static inhibited inhibit(float *restrict currents, float *restrict unit, const sublayer *s, int64_t row) {
    int64_t n = s->cells;
    const float *gain = s->vectors, *inhibition = gain + s->inner;
    memcpy(unit, s->hidden + row * s->inner, n * sizeof(float));
    float scale = to_unit_rms(unit, n), sum = 0;
    SIMD_SUM(sum) EACH_CELL {
        currents[i] = unit[i] * gain[i];
        sum += currents[i] < 0 ? 0 : currents[i];
    }
    add_to(currents, inhibition, -sum / n, n);
    return (inhibited){scale, sum / n};
}

static void excite(const sublayer *s, span at, float *room) {
    int64_t n = s->cells;
    float *currents = room + s->inner, leak = s->vectors[2 * s->inner];
    uint8_t *won = s->won + at.row * n;
    for (int64_t t = 0; t < at.count; t++) inhibit(currents + t * n, room, s, at.row + t);
    mark_best(won, currents, &s->winners, at.count, 1, n, 1);
    for (int64_t t = 0; t < at.count; t++, won += n) {
        float *restrict activity = s->mixed + (at.row + t) * s->inner;
        fire(activity, currents + t * n, s->is_spiking ? SPIKING_CELLS : RATE_CELLS, leak, n);
        SIMD EACH_CELL activity[i] *= won[i];
        memset(activity + n, 0, (s->inner - n) * sizeof(float));
    }
}

static void through_kenyon_cells(const sublayer *s, span at, float *d_mixed, float *room) {
    int64_t n = s->cells;
    const float *gain = s->vectors, *inhibition = gain + s->inner, leak = s->vectors[2 * s->inner];
    float *d_gain = s->d_vectors + at.b * 3 * s->inner, *d_inhibition = d_gain + s->inner;
    float *d_leak = d_inhibition + s->inner, *currents = room, *unit = room + s->inner;
    for (int64_t row = at.row; row < at.row + at.count; row++, d_mixed += s->inner) {
        float *d = memset(s->d_hidden + row * s->inner, 0, s->inner * sizeof(float)), d_excitation = 0;
        inhibited noted = inhibit(currents, unit, s, row);
        const uint8_t *won = s->won + row * n;
        SIMD EACH_CELL d_mixed[i] *= won[i];
        int cells = s->is_spiking ? SPIKING_CELLS : RATE_CELLS;
        *d_leak += through_cells(d, d_mixed, s->mixed + row * s->inner, currents, 0, cells, leak, n);
        add_to(d_inhibition, d, -noted.excitation, n);
        SIMD_SUM(d_excitation) EACH_CELL d_excitation -= d[i] * inhibition[i];
        SIMD EACH_CELL {
            float d_normed = d[i] + (unit[i] * gain[i] > 0 ? d_excitation / n : 0);
            d_gain[i] += d_normed * unit[i];
            d[i] = d_normed * gain[i];
        }
        through_unit_rms(d, unit, noted.scale, n);
    }
}

static span span_of(const stack_shape *shape, int64_t b, int64_t chunk) {
    int64_t first = chunk * shape->chunk;
    return (span){b, first, least(shape->chunk, shape->length - first), b * shape->length + first};
}

/* LayerNorm without its weights, into `unit`. Returns the factor. */
static float standardise(float *restrict unit, const float *restrict x, int64_t n) {
    float mean = mean_of(x, n);
    SIMD EACH_CELL unit[i] = x[i] - mean;
    return to_unit_rms(unit, n);
}

/* Changes the chunk's part of `stream`, and adds the mean of its standardised tokens to `pooled` [batch, d]. */
void chunk_forward(float *stream, float *pooled, const float *offsets, const sublayer *sublayers, float *rooms,
                   const stack_shape *shape, int64_t chunk, int64_t threads) {
    int64_t d = shape->width;
    PARALLEL_ROWS
    for (int64_t b = 0; b < shape->batch; b++) {
        span at = span_of(shape, b, chunk);
        float *x = stream + at.row * d, *room = rooms + b * shape->room;
        for (const sublayer *s = sublayers; s < sublayers + shape->sublayers; s++) {
            float *normed = memcpy(s->normed + at.row * d, x, at.count * d * sizeof(float));
            for (int64_t t = 0; t < at.count; t++) {
                add_to(normed + t * d, offsets + b * d, 1, d);
                s->scales[at.row + t] = to_unit_rms(normed + t * d, d);
            }
            multiply(s->hidden + at.row * s->inner, normed, s->in_turned, at.count, s->inner, d, 0);
            if (s->kind == ATTENTION) attend(s, at, shape->length, room);
            else excite(s, at, room);
            multiply(x, s->mixed + at.row * s->mixed_width, s->out_turned, at.count, d, s->mixed_width, 1);
        }
        for (int64_t t = 0; t < at.count; t++) {
            standardise(room, x + t * d, d);
            add_to(pooled + b * d, room, 1.0f / shape->chunk, d);
        }
    }
}

/* Turns the chunk's part of `d_stream` into the gradient of its input, and adds to `d_offsets` [batch, d]. */
void chunk_backward(float *d_stream, float *d_offsets, const float *d_pooled, const float *stream,
                    const sublayer *sublayers, float *rooms, const stack_shape *shape, int64_t chunk, int64_t threads) {
    int64_t d = shape->width;
    PARALLEL_ROWS
    for (int64_t b = 0; b < shape->batch; b++) {
        span at = span_of(shape, b, chunk);
        float *d_x = d_stream + at.row * d, *room = rooms + b * shape->room, *d_own = room + d;
        for (int64_t t = 0; t < at.count; t++) {
            float scale = standardise(room, stream + (at.row + t) * d, d), shift = mean_of(d_pooled + b * d, d);
            SIMD for (int64_t i = 0; i < d; i++) d_own[i] = d_pooled[b * d + i] - shift;
            through_unit_rms(d_own, room, scale, d);
            add_to(d_x + t * d, d_own, 1.0f / shape->chunk, d);
        }
        for (int64_t index = shape->sublayers - 1; index >= 0; index--) {
            const sublayer *s = sublayers + index;
            float *d_mixed = room, *rest = room + at.count * s->mixed_width, *d_normed = room;
            memcpy(s->d_output + at.row * d, d_x, at.count * d * sizeof(float));
            multiply(d_mixed, d_x, s->out, at.count, s->mixed_width, d, 0);
            if (s->kind == ATTENTION) through_attention(s, at, shape->length, d_mixed, rest);
            else through_kenyon_cells(s, at, d_mixed, rest);
            multiply(d_normed, s->d_hidden + at.row * s->inner, s->in, at.count, d, s->inner, 0);
            for (int64_t t = 0; t < at.count; t++) {
                through_unit_rms(d_normed + t * d, s->normed + (at.row + t) * d, s->scales[at.row + t], d);
                add_to(d_x + t * d, d_normed + t * d, 1, d);
                add_to(d_offsets + b * d, d_normed + t * d, 1, d);
            }
        }
    }
}
