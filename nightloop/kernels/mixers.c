/* mHC's weights for reading, writing and remixing n streams, from their logits. Each lane of a vector takes a token.
 *
 * A token's logits are n to read, n to write and n * n to remix. Each of those parts has its own scale.
 */
#include "product.h"

enum { PARTS = 3, USUAL_STREAMS = 4 };

INLINE int64_t part_of(int64_t logit, int64_t n) { return least(logit / n, PARTS - 1); }

/* Sinkhorn's even turns divide the columns, and its odd ones the rows. */
INLINE int64_t entry(int64_t turn, int64_t line, int64_t i, int64_t n) {
    return turn % 2 ? line * n + i : i * n + line;
}

/* Divides the lines of m by their sums, which it keeps in `sums` [turns, n]. */
INLINE void divide_lines(int64_t n, vector *m, vector *sums, int64_t turns, float floor) {
    for (int64_t turn = 0; turn < turns; turn++)
        for (int64_t line = 0; line < n; line++) {
            vector sum = floor + (vector){0};
            for (int64_t i = 0; i < n; i++) sum += m[entry(turn, line, i, n)];
            sums[turn * n + line] = sum;
            vector inverse = 1 / sum;
            for (int64_t i = 0; i < n; i++) m[entry(turn, line, i, n)] *= inverse;
        }
}

/* Takes the gradient d back through the turns. It undoes each division of m, so that no turn had to be kept. */
INLINE void divide_lines_backward(int64_t n, vector *d, vector *m, const vector *sums, int64_t turns) {
    for (int64_t turn = turns; turn--;)
        for (int64_t line = 0; line < n; line++) {
            vector sum = sums[turn * n + line], inverse = 1 / sum, along = {0};
            for (int64_t i = 0; i < n; i++) along += d[entry(turn, line, i, n)] * m[entry(turn, line, i, n)];
            for (int64_t i = 0; i < n; i++) {
                int64_t e = entry(turn, line, i, n);
                d[e] = (d[e] - along) * inverse;
                m[e] *= sum;
            }
        }
}

/* The usual size has its own copy of a loop, which the compiler unrolls. */
#define WITH_SIZE(n, loop, ...) (n == USUAL_STREAMS ? loop(USUAL_STREAMS, __VA_ARGS__) : loop(n, __VA_ARGS__))

/* Takes `count` tokens' raw logits to the sigmoids of the first two parts, and the softmax of each row of the third. */
static void squash(vector *squashed, const float *raw, const float *scale, const float *bias, int64_t count,
                   int64_t n) {
    int64_t logits = (2 + n) * n;
    copy_turned((float *)squashed, LANES, raw, logits, count, logits);
    for (int64_t e = 0; e < logits; e++) squashed[e] = scale[part_of(e, n)] * squashed[e] + bias[e];
    float *gates = (float *)squashed;
    SIMD for (int64_t i = 0; i < 2 * n * LANES; i++) gates[i] = sigmoid(gates[i]);
    for (vector *row = squashed + 2 * n; row < squashed + logits; row += n) {
        vector top = row[0], sum = {0};
        for (int64_t j = 1; j < n; j++) top = larger(top, row[j]);
        for (int64_t j = 0; j < n; j++) row[j] -= top;
        float *entries = (float *)row;
        SIMD for (int64_t i = 0; i < n * LANES; i++) entries[i] = exponential(entries[i]);
        for (int64_t j = 0; j < n; j++) sum += row[j];
        for (int64_t j = 0; j < n; j++) row[j] /= sum;
    }
}

/* Takes the gradient d of the squashed logits to that of the logits. */
static void squash_backward(vector *d, const vector *squashed, int64_t n) {
    for (int64_t e = 0; e < 2 * n; e++) d[e] *= squashed[e] * (1 - squashed[e]);
    for (int64_t row = 2 * n; row < (2 + n) * n; row += n) {
        vector along = {0};
        for (int64_t e = row; e < row + n; e++) along += d[e] * squashed[e];
        for (int64_t e = row; e < row + n; e++) d[e] = (d[e] - along) * squashed[e];
    }
}

/* `read` and `write` are [tokens, n], and `matrix` is [tokens, n, n]. */
void mixers_forward(float *read, float *write, float *matrix, const float *raw, const float *scale, const float *bias,
                    int64_t tokens, int64_t n, int64_t turns, float floor, int64_t threads) {
    int64_t logits = (2 + n) * n;
    PARALLEL_ROWS for (int64_t band = 0; band < tokens; band += BAND) {
        vector *weights = (vector *)scratch(LANES * (logits + turns * n));
        vector *m = weights + 2 * n, *sums = weights + logits;
        for (int64_t first = band; first < least(band + BAND, tokens); first += LANES) {
            int64_t count = least(LANES, tokens - first);
            squash(weights, raw + first * logits, scale, bias, count, n);
            for (int64_t i = 0; i < n; i++) weights[i] += floor, weights[n + i] *= 2;
            for (int64_t e = 0; e < n * n; e++) m[e] += floor;
            WITH_SIZE(n, divide_lines, m, sums, turns, floor);
            copy_turned(read + first * n, n, (float *)weights, LANES, n, count);
            copy_turned(write + first * n, n, (float *)(weights + n), LANES, n, count);
            copy_turned(matrix + first * n * n, n * n, (float *)m, LANES, n * n, count);
        }
        free(weights);
    }
}

/* `d_scales` is [bands, PARTS] and `d_biases` is [bands, logits]. Both come zeroed. */
void mixers_backward(float *d_raw, float *d_scales, float *d_biases, const float *d_read, const float *d_write,
                     const float *d_matrix, const float *raw, const float *scale, const float *bias, int64_t tokens,
                     int64_t n, int64_t turns, float floor, int64_t threads) {
    int64_t logits = (2 + n) * n;
    PARALLEL_ROWS for (int64_t band = 0; band < tokens; band += BAND) {
        vector *squashed = (vector *)scratch(LANES * (2 * logits + n * n + turns * n));
        vector *d = squashed + logits, *m = d + logits, *sums = m + n * n;
        for (int64_t first = band; first < least(band + BAND, tokens); first += LANES) {
            int64_t count = least(LANES, tokens - first);
            squash(squashed, raw + first * logits, scale, bias, count, n);
            for (int64_t e = 0; e < n * n; e++) m[e] = squashed[2 * n + e] + floor;
            WITH_SIZE(n, divide_lines, m, sums, turns, floor);

            copy_turned((float *)d, LANES, d_read + first * n, n, count, n);
            copy_turned((float *)(d + n), LANES, d_write + first * n, n, count, n);
            copy_turned((float *)(d + 2 * n), LANES, d_matrix + first * n * n, n * n, count, n * n);
            for (int64_t i = 0; i < n; i++) d[n + i] *= 2;
            WITH_SIZE(n, divide_lines_backward, d + 2 * n, m, sums, turns);
            squash_backward(d, squashed, n);

            for (int64_t e = 0; e < logits; e++) {
                int64_t part = part_of(e, n);
                float d_scale = 0, d_bias = 0;
                for (int64_t lane = 0, own = first * logits + e; lane < count; lane++, own += logits) {
                    d_raw[own] = scale[part] * d[e][lane];
                    d_scale += raw[own] * d[e][lane];
                    d_bias += d[e][lane];
                }
                d_scales[band / BAND * PARTS + part] += d_scale;
                d_biases[band / BAND * logits + e] += d_bias;
            }
        }
        free(squashed);
    }
}
