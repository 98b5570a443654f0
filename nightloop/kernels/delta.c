/* The delta rule, token by token: S = diag(decay) S, then S += k (write (v - S'k))', then out = S'q.
 *
 * Inputs are [sequences, length, width], in whole vectors, but for one `write` a token. A head's S fits the first
 * cache, where this beats the chunked form. The forward pass marks S every STRETCH tokens, and the backward replays.
 */
#include "scalar.h"

enum { STRETCH = 8 };

/* `after` may be `before`. `error` gets v - S'k. */
INLINE void advance(vector *after, const vector *before, vector *error, vector *out, const float *q, const float *k,
                    const vector *v, const float *decay, float write, int64_t width) {
    int64_t wide = width / LANES;
    for (int64_t j = 0; j < wide; j++) {
        vector known[4] = {0}, read[4] = {0}; /* four sums, as one would wait on itself */
        for (int64_t i = 0; i < width; i += 4)
            for (int r = 0; r < 4; r++) known[r] += k[i + r] * decay[i + r] * before[(i + r) * wide + j];
        vector update = write * (error[j] = v[j] - (known[0] + known[1] + known[2] + known[3]));
        for (int64_t i = 0; i < width; i += 4)
            for (int r = 0; r < 4; r++) {
                int64_t at = (i + r) * wide + j;
                read[r] += q[i + r] * (after[at] = decay[i + r] * before[at] + k[i + r] * update);
            }
        if (out) out[j] = read[0] + read[1] + read[2] + read[3];
    }
}

void delta_forward(vector *out, vector *memory, vector *marks, const float *q, const float *k, const vector *v,
                   const float *decay, const float *write, int64_t sequences, int64_t length, int64_t width,
                   int64_t threads) {
    int64_t wide = width / LANES, size = width * wide;
    PARALLEL for (int64_t sequence = 0; sequence < sequences; sequence++) {
        vector *own = memory + sequence * size, *error = (vector *)scratch(width);
        for (int64_t t = 0, row = sequence * length; t < length; t++, row++) {
            int64_t at = row * width, stretch = sequence * blocks_of(STRETCH, length) + t / STRETCH;
            if (marks && t % STRETCH == 0) memcpy(marks + stretch * size, own, sizeof(vector) * size);
            advance(own, own, error, out + row * wide, q + at, k + at, v + row * wide, decay + at, write[row], width);
        }
        free(error);
    }
}

/* d_memory comes as the gradient of the last S, and leaves as the first's. */
void delta_backward(float *d_q, float *d_k, vector *d_v, float *d_decay, float *d_write, vector *d_memory,
                    const vector *d_out, const vector *marks, const float *q, const float *k, const vector *v,
                    const float *decay, const float *write, int64_t sequences, int64_t length, int64_t width,
                    int64_t threads) {
    int64_t wide = width / LANES, size = width * wide, stretches = blocks_of(STRETCH, length);
    PARALLEL for (int64_t sequence = 0; sequence < sequences; sequence++) {
        vector *states = (vector *)scratch(LANES * ((STRETCH + 1) * size + STRETCH * wide + 3 * width));
        vector *errors = states + (STRETCH + 1) * size, *by_q = errors + STRETCH * wide, *by_k = by_q + width;
        vector *by_decay = by_k + width, *d = d_memory + sequence * size;
        for (int64_t stretch = stretches; stretch--;) {
            int64_t first = sequence * length + stretch * STRETCH, count = least(STRETCH, length - stretch * STRETCH);
            memcpy(states, marks + (sequence * stretches + stretch) * size, sizeof(vector) * size);
            for (int64_t t = 0, row = first, at = row * width; t < count; t++, row++, at += width)
                advance(states + (t + 1) * size, states + t * size, errors + t * wide, NULL, q + at, k + at,
                        v + row * wide, decay + at, write[row], width);
            for (int64_t t = count; t--;) {
                int64_t row = first + t, at = row * width;
                const vector *before = states + t * size, *after = before + size;
                vector by_write = {0};
                memset(by_q, 0, sizeof(vector) * 3 * width);
                for (int64_t j = 0; j < wide; j++) {
                    vector d_read = d_out[row * wide + j], error = errors[t * wide + j], sums[4] = {0};
                    for (int64_t i = 0; i < width; i += 4)
                        for (int r = 0; r < 4; r++)
                            sums[r] += k[at + i + r] * (d[(i + r) * wide + j] += q[at + i + r] * d_read);
                    vector d_update = sums[0] + sums[1] + sums[2] + sums[3], update = write[row] * error;
                    vector d_error = d_v[row * wide + j] = write[row] * d_update;
                    by_write += d_update * error;
                    for (int64_t i = 0, cell = j; i < width; i++, cell += wide) {
                        vector d_after = d[cell], d_decayed = d_after - k[at + i] * d_error, old = before[cell];
                        by_q[i] += after[cell] * d_read;
                        by_k[i] += d_after * update - decay[at + i] * old * d_error;
                        by_decay[i] += d_decayed * old;
                        d[cell] = decay[at + i] * d_decayed;
                    }
                }
                sum_each(d_q + at, by_q, width), sum_each(d_k + at, by_k, width);
                sum_each(d_decay + at, by_decay, width), sum_each(d_write + row, &by_write, 1);
            }
        }
        free(states);
    }
}
