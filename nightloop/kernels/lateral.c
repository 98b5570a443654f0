/* The mixing of a token's slots in the liquid layer. h is [slots, tokens, width].
 *
 * A token's matrices are too small for vectors, so each lane takes a token. A tile is one vector of tokens, held as
 * [width, slots]. The maps are [MAPS, width, width]. A slot's keys are h itself, since the caller folds the keys' map
 * into the queries', and likewise the map of the output into the values'.
 */
#include "product.h"

enum { LEFT, RIGHT, QUERY, VALUE, MAPS };
enum { STRETCH = 256 }; /* the tokens of a task, as in lateral.py */

typedef struct {
    int64_t slots, tokens, width;
} shape;

/* A matrix of vectors. Entry (i, j) is at[i * down + j * across]. */
typedef struct {
    const vector *at;
    int64_t down, across;
} lanes;

INLINE void lanewise_tile(int rows, int columns, vector *c, int64_t c_down, lanes a, lanes b, int64_t depth, int add) {
    vector sums[2][4];
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < columns; j++) sums[i][j] = add ? c[i * c_down + j] : (vector){0};
    for (int64_t p = 0; p < depth; p++, a.at += a.across, b.at += b.down)
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < columns; j++) sums[i][j] += a.at[i * a.down] * b.at[j * b.across];
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < columns; j++) c[i * c_down + j] = sums[i][j];
}

INLINE void lanewise_strip(int rows, vector *c, lanes a, lanes b, int64_t columns, int64_t depth, int add) {
    int64_t j = 0;
    for (; j + 4 <= columns; j += 4, b.at += 4 * b.across) lanewise_tile(rows, 4, c + j, columns, a, b, depth, add);
    for (; j < columns; j++, b.at += b.across) lanewise_tile(rows, 1, c + j, columns, a, b, depth, add);
}

/* In each lane, c [rows, columns] = a [rows, depth] b [depth, columns], plus c if `add`. */
static void lanewise(vector *c, lanes a, lanes b, int64_t rows, int64_t columns, int64_t depth, int add) {
    for (; rows >= 2; rows -= 2, c += 2 * columns, a.at += 2 * a.down) lanewise_strip(2, c, a, b, columns, depth, add);
    if (rows) lanewise_strip(1, c, a, b, columns, depth, add);
}

/* As `product`, for b and c that are matrices of vectors with `columns` each. */
INLINE void map_lanes(vector *c, strided a, const vector *b, int64_t rows, int64_t columns, int64_t depth, int add) {
    product((float *)c, columns * LANES, a, (const float *)b, columns * LANES, rows, columns * LANES, depth, add);
}

/* Lanes beyond the last token get zeros. */
static void read_tile(vector *tile, const float *x, int64_t first, const shape *s) {
    int64_t count = least(LANES, s->tokens - first);
    if (count < LANES) memset(tile, 0, sizeof(vector) * s->width * s->slots);
    for (int64_t slot = 0; slot < s->slots; slot++) {
        const float *rows = x + (slot * s->tokens + first) * s->width;
        copy_turned((float *)(tile + slot), s->slots * LANES, rows, s->width, count, s->width);
    }
}

static void write_tile(float *x, const vector *tile, int64_t first, const shape *s) {
    int64_t count = least(LANES, s->tokens - first);
    for (int64_t slot = 0; slot < s->slots; slot++) {
        float *rows = x + (slot * s->tokens + first) * s->width;
        copy_turned(rows, s->width, (const float *)(tile + slot), s->slots * LANES, s->width, count);
    }
}

/* What both passes compute of a tile. All are [width, slots], but `mapped` has MAPS of those. */
typedef struct {
    vector *h, *mapped, *ring;
    vector *weights; /* the attention, [asking slot, slot] */
} mixing;

static mixing new_mixing(const shape *s) {
    int64_t size = s->width * s->slots;
    vector *room = (vector *)scratch(LANES * ((MAPS + 2) * size + s->slots * s->slots));
    return (mixing){room, room + size, room + (MAPS + 1) * size, room + (MAPS + 2) * size};
}

INLINE int64_t slot_before(int64_t slot, int64_t slots) { return slot ? slot - 1 : slots - 1; }
INLINE int64_t slot_after(int64_t slot, int64_t slots) { return slot + 1 < slots ? slot + 1 : 0; }

INLINE void softmax(vector *row, int64_t count) {
    vector top = row[0], sum = {0};
    for (int64_t j = 1; j < count; j++) top = larger(top, row[j]);
    for (int64_t j = 0; j < count; j++) row[j] -= top;
    float *flat = (float *)row;
    SIMD for (int64_t i = 0; i < count * LANES; i++) flat[i] = exponential(flat[i]);
    for (int64_t j = 0; j < count; j++) sum += row[j];
    vector inverse = 1 / sum;
    for (int64_t j = 0; j < count; j++) row[j] *= inverse;
}

static void open_tile(mixing m, const float *h, const float *maps, int64_t first, const shape *s) {
    int64_t slots = s->slots, width = s->width, size = width * slots;
    read_tile(m.h, h, first, s);
    map_lanes(m.mapped, (strided){maps, width, 1}, m.h, MAPS * width, slots, width, 0);

    const vector *left = m.mapped + LEFT * size, *right = m.mapped + RIGHT * size;
    for (int64_t at = 0; at < size; at += slots)
        for (int64_t slot = 0; slot < slots; slot++)
            m.ring[at + slot] = left[at + slot_before(slot, slots)] + right[at + slot_after(slot, slots)];
    float *ring = (float *)m.ring;
    SIMD for (int64_t i = 0; i < size * LANES; i++) ring[i] = activate(TANH, ring[i]).value;

    lanewise(m.weights, (lanes){m.mapped + QUERY * size, 1, slots}, (lanes){m.h, slots, 1}, slots, slots, width, 0);
    for (int64_t slot = 0; slot < slots; slot++) softmax(m.weights + slot * slots, slots);
}

/* The coupling is [source, destination]. */
void lateral_forward(float *y, const float *h, const float *maps, const float *coupling, const float *ring_gain,
                     const shape *s, int64_t threads) {
    int64_t slots = s->slots, width = s->width, size = width * slots;
    PARALLEL for (int64_t stretch = 0; stretch < s->tokens; stretch += STRETCH) {
        mixing m = new_mixing(s);
        for (int64_t first = stretch; first < least(stretch + STRETCH, s->tokens); first += LANES) {
            open_tile(m, h, maps, first, s);
            vector *sum = m.ring;
            for (int64_t i = 0; i < size; i++) sum[i] *= *ring_gain;
            lanes values = {m.mapped + VALUE * size, slots, 1};
            lanewise(sum, values, (lanes){m.weights, 1, slots}, width, slots, slots, 1);
            for (int64_t at = 0; at < size; at += slots)
                map_lanes(sum + at, (strided){coupling, 1, slots}, m.h + at, slots, 1, slots, 1);
            write_tile(y, sum, first, s);
        }
        free(m.h);
    }
}

/* Writes the gradients of the queries and values, and to d_h those of the keys. d_scores is room for a tile's. */
static void differentiate_attention(vector *d_mapped, vector *d_h, vector *d_scores, const vector *d, mixing m,
                                    const shape *s) {
    int64_t slots = s->slots, width = s->width, size = width * slots;
    lanes queries = {m.mapped + QUERY * size, slots, 1}, values = {m.mapped + VALUE * size, slots, 1};
    lanewise(d_mapped + VALUE * size, (lanes){d, slots, 1}, (lanes){m.weights, slots, 1}, width, slots, slots, 0);
    lanewise(d_scores, (lanes){d, 1, slots}, values, slots, slots, width, 0);
    for (int64_t row = 0; row < slots * slots; row += slots) {
        vector mean = {0};
        for (int64_t at = row; at < row + slots; at++) mean += m.weights[at] * d_scores[at];
        for (int64_t at = row; at < row + slots; at++) d_scores[at] = m.weights[at] * (d_scores[at] - mean);
    }
    lanewise(d_mapped + QUERY * size, (lanes){m.h, slots, 1}, (lanes){d_scores, 1, slots}, width, slots, slots, 0);
    lanewise(d_h, queries, (lanes){d_scores, slots, 1}, width, slots, slots, 0);
}

/* Each stretch has a row in d_parameters: the gradients of the maps, the coupling and the ring's gain, in turn. */
void lateral_backward(float *d_h, float *d_parameters, const float *d_y, const float *h, const float *maps,
                      const float *coupling, const float *ring_gain, const shape *s, int64_t threads) {
    int64_t slots = s->slots, width = s->width, size = width * slots;
    int64_t parameters = MAPS * width * width + slots * slots + 1;
    PARALLEL for (int64_t stretch = 0; stretch < s->tokens; stretch += STRETCH) {
        mixing m = new_mixing(s), d = new_mixing(s);
        vector *d_maps = (vector *)scratch(LANES * parameters), *d_coupling = d_maps + MAPS * width * width;
        vector *d_ring_gain = d_coupling + slots * slots, *d_sum = d.ring;
        for (int64_t first = stretch; first < least(stretch + STRETCH, s->tokens); first += LANES) {
            open_tile(m, h, maps, first, s);
            read_tile(d_sum, d_y, first, s);
            differentiate_attention(d.mapped, d.h, d.weights, d_sum, m, s);
            for (int64_t at = 0; at < size; at += slots) {
                for (int64_t slot = 0; slot < slots; slot++) {
                    vector ring = m.ring[at + slot], d_input = *ring_gain * d_sum[at + slot] * (1 - ring * ring);
                    *d_ring_gain += d_sum[at + slot] * ring;
                    d.mapped[LEFT * size + at + slot_before(slot, slots)] = d_input;
                    d.mapped[RIGHT * size + at + slot_after(slot, slots)] = d_input;
                }
                map_lanes(d.h + at, (strided){coupling, slots, 1}, d_sum + at, slots, 1, slots, 1);
            }
            map_lanes(d.h, (strided){maps, 1, width}, d.mapped, width, slots, MAPS * width, 1);
            write_tile(d_h, d.h, first, s);

            lanes by_slot = {m.h, 1, slots};
            lanewise(d_maps, (lanes){d.mapped, slots, 1}, by_slot, MAPS * width, width, slots, 1);
            lanewise(d_coupling, by_slot, (lanes){d_sum, slots, 1}, slots, slots, width, 1);
        }
        sum_each(d_parameters + stretch / STRETCH * parameters, d_maps, parameters);
        free(d_maps), free(d.h), free(m.h);
    }
}
