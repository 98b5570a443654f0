/* Each token's own small matrix, applied to its streams; and the balancing of such matrices. */
#include "scalar.h"

/* y [tokens, outs, width] = matrix [tokens, outs, ins] x [tokens, ins, width], + write [tokens, outs] fresh. */
void mix_forward(float *y, const float *matrix, const float *x, const float *write, const float *fresh, int64_t tokens,
                 int64_t outs, int64_t ins, int64_t width, int64_t threads) {
    PARALLEL_ROWS for (int64_t token = 0; token < tokens; token++)
        for (int64_t o = token * outs; o < (token + 1) * outs; o++) {
            float *sum = y + o * width;
            if (fresh) {
                SIMD for (int64_t j = 0; j < width; j++) sum[j] = write[o] * fresh[token * width + j];
            } else memset(sum, 0, sizeof(float) * width);
            for (int64_t i = 0; i < ins; i++) {
                const float share = matrix[o * ins + i], *stream = x + (token * ins + i) * width;
                SIMD for (int64_t j = 0; j < width; j++) sum[j] += share * stream[j];
            }
        }
}

/* For one stream, which output o has taken shares[o * step] of. */
INLINE void unmix(float *d_stream, float *d_shares, const float *d_y, const float *stream, const float *shares,
                  int64_t step, int64_t outs, int64_t width) {
    memset(d_stream, 0, sizeof(float) * width);
    for (int64_t o = 0; o < outs; o++, d_y += width) {
        float share = shares[o * step], dot = 0;
        SIMD_SUM(dot) for (int64_t j = 0; j < width; j++) dot += d_y[j] * stream[j], d_stream[j] += share * d_y[j];
        d_shares[o * step] = dot;
    }
}

void mix_backward(float *d_matrix, float *d_x, float *d_write, float *d_fresh, const float *d_y, const float *matrix,
                  const float *x, const float *write, const float *fresh, int64_t tokens, int64_t outs, int64_t ins,
                  int64_t width, int64_t threads) {
    PARALLEL_ROWS for (int64_t token = 0; token < tokens; token++) {
        const float *d = d_y + token * outs * width;
        for (int64_t i = 0; i < ins; i++) {
            int64_t stream = (token * ins + i) * width, entry = token * outs * ins + i;
            unmix(d_x + stream, d_matrix + entry, d, x + stream, matrix + entry, ins, outs, width);
        }
        int64_t own = token * width, entry = token * outs;
        if (fresh) unmix(d_fresh + own, d_write + entry, d, fresh + own, write + entry, 1, outs, width);
    }
}

/* Matrices are [n, n, tokens], and a task takes GROUP tokens. Even turns divide the columns, and odd ones the rows. */
enum { GROUP = 32 };
typedef float group[GROUP];

INLINE int64_t entry(int64_t turn, int64_t line, int64_t i, int64_t n) {
    return turn % 2 ? line * n + i : i * n + line;
}

/* Without d_balanced, `out` gets the balanced matrices. With it, the gradient for `start`. */
void sinkhorn(float *out, const float *start, const float *d_balanced, int64_t tokens, int64_t n, int64_t turns,
              float floor, int64_t threads) {
    PARALLEL_ROWS for (int64_t first = 0; first < tokens; first += GROUP) {
        size_t bytes = sizeof(float) * least(GROUP, tokens - first);
        group *m = (group *)scratch(GROUP * (2 * n * n + turns * n)), *d = m + n * n, *sums = d + n * n;
        for (int64_t e = 0; e < n * n; e++) memcpy(m[e], start + e * tokens + first, bytes);
        for (int64_t turn = 0; turn < turns; turn++)
            for (int64_t line = 0; line < n; line++) {
                float *sum = sums[turn * n + line];
                group inverse;
                for (int64_t i = 0; i < n; i++) {
                    SIMD for (int t = 0; t < GROUP; t++) sum[t] += m[entry(turn, line, i, n)][t];
                }
                SIMD for (int t = 0; t < GROUP; t++) inverse[t] = 1 / (sum[t] += floor);
                for (int64_t i = 0; i < n; i++) {
                    SIMD for (int t = 0; t < GROUP; t++) m[entry(turn, line, i, n)][t] *= inverse[t];
                }
            }
        if (d_balanced) {
            for (int64_t e = 0; e < n * n; e++) memcpy(d[e], d_balanced + e * tokens + first, bytes);
            for (int64_t turn = turns; turn--;)
                for (int64_t line = 0; line < n; line++) {
                    group along = {0}, inverse;
                    const float *sum = sums[turn * n + line];
                    SIMD for (int t = 0; t < GROUP; t++) inverse[t] = 1 / sum[t];
                    for (int64_t i = 0; i < n; i++) {
                        int64_t e = entry(turn, line, i, n);
                        SIMD for (int t = 0; t < GROUP; t++) along[t] += d[e][t] * m[e][t];
                    }
                    for (int64_t i = 0; i < n; i++) { /* and the division is undone, so no turn had to be kept */
                        int64_t e = entry(turn, line, i, n);
                        SIMD for (int t = 0; t < GROUP; t++)
                            d[e][t] = (d[e][t] - along[t]) * inverse[t], m[e][t] *= sum[t];
                    }
                }
        }
        for (int64_t e = 0; e < n * n; e++) memcpy(out + e * tokens + first, d_balanced ? d[e] : m[e], bytes);
        free(m);
    }
}
