/* The delta rule, token by token: S = diag(decay) S, then S += k (write (v - S'k))', then out = S'q.
 *
 * Inputs are [sequences, length, width], in whole vectors, but for one `write` a token. A head's S fits the first
 * cache, where this beats the chunked form. The forward pass marks S every STRETCH tokens, and the backward replays.
 */
#include "scalar.h"

enum { STRETCH = 8 };

/* The columns of S never meet. So a loop goes down a strip of them, which is `span` vectors wide, and each number of
 * q, k or the decay that it loads serves the whole strip. */
enum { WIDEST_SPAN = 2 };
#define WITH_SPAN(width, loop, ...) \
    ((width) % (WIDEST_SPAN * LANES) ? loop(1, __VA_ARGS__) : loop(WIDEST_SPAN, __VA_ARGS__))

typedef struct {
    const float *q, *k, *v, *decay, *write;
} inputs;

INLINE inputs at_row(inputs x, int64_t row, int64_t width) {
    return (inputs){x.q + row * width, x.k + row * width, x.v + row * width, x.decay + row * width, x.write + row};
}

/* `after` may be `before`. `error` gets v - S'k. Without an `out`, nothing is read. */
INLINE void advance(int span, vector *after, const vector *before, vector *error, vector *out, inputs x,
                    int64_t width) {
    int64_t wide = width / LANES;
    for (int64_t j = 0; j < wide; j += span) {
        vector known[WIDEST_SPAN][4] = {0}, read[WIDEST_SPAN][4] = {0}; /* four sums, as one would wait on itself */
        vector update[WIDEST_SPAN];
        for (int64_t i = 0; i < width; i += 4)
            for (int r = 0; r < 4; r++) {
                float decayed_key = x.k[i + r] * x.decay[i + r];
                for (int s = 0; s < span; s++) known[s][r] += decayed_key * before[(i + r) * wide + j + s];
            }
        for (int s = 0; s < span; s++) {
            error[j + s] = ((const vector *)x.v)[j + s] - (known[s][0] + known[s][1] + known[s][2] + known[s][3]);
            update[s] = *x.write * error[j + s];
        }
        for (int64_t i = 0; i < width; i += 4)
            for (int r = 0; r < 4; r++) {
                float q = x.q[i + r], k = x.k[i + r], decay = x.decay[i + r];
                for (int s = 0; s < span; s++) {
                    int64_t cell = (i + r) * wide + j + s;
                    vector written = after[cell] = decay * before[cell] + k * update[s];
                    if (out) read[s][r] += q * written;
                }
            }
        for (int s = 0; out && s < span; s++) out[j + s] = read[s][0] + read[s][1] + read[s][2] + read[s][3];
    }
}

void delta_forward(vector *out, vector *memory, vector *marks, const float *q, const float *k, const float *v,
                   const float *decay, const float *write, int64_t sequences, int64_t length, int64_t width,
                   int64_t threads) {
    int64_t wide = width / LANES, size = width * wide;
    inputs all = {q, k, v, decay, write};
    PARALLEL for (int64_t sequence = 0; sequence < sequences; sequence++) {
        vector *own = memory + sequence * size, *error = (vector *)scratch(width);
        for (int64_t t = 0, row = sequence * length; t < length; t++, row++) {
            int64_t stretch = sequence * blocks_of(STRETCH, length) + t / STRETCH;
            if (marks && t % STRETCH == 0) memcpy(marks + stretch * size, own, sizeof(vector) * size);
            WITH_SPAN(width, advance, own, own, error, out + row * wide, at_row(all, row, width), width);
        }
        free(error);
    }
}

/* A token's gradients, each as a vector whose lanes are yet to be summed. */
typedef struct {
    vector *q, *k, *decay, *write;
} partial_sums;

/* Takes d, the gradient of S, from after a token to before it. */
INLINE void retreat(int span, vector *d, vector *d_v, partial_sums by, const vector *d_out, const vector *before,
                    const vector *errors, inputs x, int64_t width) {
    int64_t wide = width / LANES;
    *by.write = (vector){0};
    for (int64_t j = 0; j < wide; j += span) {
        vector d_read[WIDEST_SPAN], update[WIDEST_SPAN], d_error[WIDEST_SPAN], sums[WIDEST_SPAN][4] = {0};
        for (int s = 0; s < span; s++) d_read[s] = d_out[j + s];
        for (int64_t i = 0; i < width; i += 4)
            for (int r = 0; r < 4; r++) {
                float q = x.q[i + r], k = x.k[i + r];
                for (int s = 0; s < span; s++) sums[s][r] += k * (d[(i + r) * wide + j + s] += q * d_read[s]);
            }
        for (int s = 0; s < span; s++) {
            vector d_update = sums[s][0] + sums[s][1] + sums[s][2] + sums[s][3];
            update[s] = *x.write * errors[j + s];
            d_error[s] = d_v[j + s] = *x.write * d_update;
            *by.write += d_update * errors[j + s];
        }
        for (int64_t i = 0; i < width; i++) {
            float k = x.k[i], decay = x.decay[i];
            vector by_q = {0}, by_k = {0}, by_decay = {0};
            if (j) by_q = by.q[i], by_k = by.k[i], by_decay = by.decay[i];
            for (int s = 0; s < span; s++) {
                int64_t cell = i * wide + j + s;
                vector old = before[cell], decayed = decay * old, d_after = d[cell];
                vector d_decayed = d_after - k * d_error[s];
                by_q += (decayed + k * update[s]) * d_read[s];
                by_k += d_after * update[s] - decayed * d_error[s];
                by_decay += d_decayed * old;
                d[cell] = decay * d_decayed;
            }
            by.q[i] = by_q, by.k[i] = by_k, by.decay[i] = by_decay;
        }
    }
}

/* d_memory comes as the gradient of the last S, and leaves as the first's. */
void delta_backward(float *d_q, float *d_k, vector *d_v, float *d_decay, float *d_write, vector *d_memory,
                    const vector *d_out, const vector *marks, const float *q, const float *k, const float *v,
                    const float *decay, const float *write, int64_t sequences, int64_t length, int64_t width,
                    int64_t threads) {
    int64_t wide = width / LANES, size = width * wide, stretches = blocks_of(STRETCH, length);
    inputs all = {q, k, v, decay, write};
    PARALLEL for (int64_t sequence = 0; sequence < sequences; sequence++) {
        vector *states = (vector *)scratch(LANES * ((STRETCH + 1) * size + STRETCH * wide + 3 * width + 1));
        vector *errors = states + (STRETCH + 1) * size, *sums = errors + STRETCH * wide;
        partial_sums by = {sums, sums + width, sums + 2 * width, sums + 3 * width};
        for (int64_t stretch = stretches; stretch--;) {
            int64_t first = sequence * length + stretch * STRETCH, count = least(STRETCH, length - stretch * STRETCH);
            memcpy(states, marks + (sequence * stretches + stretch) * size, sizeof(vector) * size);
            for (int64_t t = 0; t < count; t++) {
                vector *before = states + t * size;
                inputs x = at_row(all, first + t, width);
                WITH_SPAN(width, advance, before + size, before, errors + t * wide, NULL, x, width);
            }
            for (int64_t t = count; t--;) {
                int64_t row = first + t, at = row * width;
                WITH_SPAN(width, retreat, d_memory + sequence * size, d_v + row * wide, by, d_out + row * wide,
                          states + t * size, errors + t * wide, at_row(all, row, width), width);
                sum_each(d_q + at, by.q, width), sum_each(d_k + at, by.k, width);
                sum_each(d_decay + at, by.decay, width), sum_each(d_write + row, by.write, 1);
            }
        }
        free(states);
    }
}
