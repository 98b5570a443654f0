/* The mixing of each token's streams, and attention over depth. */
#include "product.h"
#include "rows.h"

/* to = share * from, plus `to` if `add`. */
INLINE void take_share(float *to, float share, const float *from, int64_t width, int add) {
    if (add) {
        SIMD for (int64_t j = 0; j < width; j++) to[j] += share * from[j];
    } else {
        SIMD for (int64_t j = 0; j < width; j++) to[j] = share * from[j];
    }
}

/* c [rows, width] = a [rows, depth] b [depth, width], for a small a and any width. */
static void mix(float *c, strided a, const float *b, int64_t rows, int64_t depth, int64_t width) {
    int64_t whole = width - width % LANES;
    product(c, width, a, b, width, rows, whole, depth, 0);
    for (int64_t i = 0; i < rows && whole < width; i++)
        for (int64_t p = 0; p < depth; p++)
            take_share(c + i * width + whole, a.at[i * a.down + p * a.across], b + p * width + whole, width - whole, p);
}

/* y [tokens, outs, width] = the transpose of matrix [tokens, ins, outs] times x [tokens, ins, width], plus
 * write [tokens, outs] times `fresh` if that is given. */
void mix_forward(float *y, const float *matrix, const float *x, const float *write, const float *fresh, int64_t tokens,
                 int64_t outs, int64_t ins, int64_t width, int64_t threads) {
    PARALLEL_ROWS for (int64_t token = 0; token < tokens; token++) {
        int64_t first = token * outs;
        mix(y + first * width, (strided){matrix + first * ins, 1, outs}, x + token * ins * width, outs, ins, width);
        for (int64_t o = first; fresh && o < first + outs; o++)
            take_share(y + o * width, write[o], fresh + token * width, width, 1);
    }
}

/* What the forward pass kept has left the cache by the time of the backward pass. */
enum { TOKENS_AHEAD = 2 };

void mix_backward(float *d_matrix, float *d_x, float *d_write, float *d_fresh, const float *d_y, const float *matrix,
                  const float *x, const float *write, const float *fresh, int64_t tokens, int64_t outs, int64_t ins,
                  int64_t width, int64_t threads) {
    PARALLEL_ROWS for (int64_t token = 0; token < tokens; token++) {
        int64_t first = token * outs, streams = token * ins * width;
        if (token + TOKENS_AHEAD < tokens) prefetch_row(x, token + TOKENS_AHEAD, sizeof *x * ins * width);
        mix(d_x + streams, (strided){matrix + first * ins, outs, 1}, d_y + first * width, ins, outs, width);
        if (fresh) mix(d_fresh + token * width, (strided){write + first, 0, 1}, d_y + first * width, 1, outs, width);
        for (int64_t o = 0; o < outs; o++) {
            const float *d = d_y + (first + o) * width;
            for (int64_t i = 0; i < ins; i++)
                d_matrix[first * ins + i * outs + o] = dot_product(d, x + streams + i * width, width);
            if (fresh) d_write[first + o] = dot_product(d, fresh + token * width, width);
        }
    }
}

/* One source in one token's mix. Its logit is the dot product of the query and the source, times `inverse`. */
typedef struct {
    float share, logit, inverse;
} term;

/* y [tokens, width] is the softmax mix of `count` sources of that shape. `terms` is [tokens, count]. */
void depth_forward(float *y, term *terms, const float *query, const float *const *sources, int64_t tokens,
                   int64_t count, int64_t width, float eps, int64_t threads) {
    PARALLEL_ROWS for (int64_t token = 0; token < tokens; token++) {
        int64_t own = token * width;
        term *of = terms + token * count;
        float top = -INFINITY, sum = 0;
        for (int64_t s = 0; s < count; s++) {
            of[s].inverse = inverse_rms(sources[s] + own, width, eps);
            of[s].logit = of[s].inverse * dot_product(sources[s] + own, query, width);
            top = of[s].logit > top ? of[s].logit : top;
        }
        for (int64_t s = 0; s < count; s++) sum += of[s].share = exponential(of[s].logit - top);
        for (int64_t s = 0; s < count; s++) {
            of[s].share /= sum;
            take_share(y + own, of[s].share, sources[s] + own, width, s > 0);
        }
    }
}

/* `d_queries` is [bands, width], and comes zeroed. */
void depth_backward(float *d_queries, float *const *d_sources, const float *d_y, const term *terms, const float *query,
                    const float *const *sources, int64_t tokens, int64_t count, int64_t width, int64_t threads) {
    PARALLEL_ROWS for (int64_t first = 0; first < tokens; first += BAND)
        for (int64_t token = first; token < least(first + BAND, tokens); token++) {
            int64_t own = token * width;
            const term *of = terms + token * count;
            float *d_query = d_queries + first / BAND * width, d_share[count], mean = 0;
            for (int64_t s = 0; s < count; s++) {
                d_share[s] = dot_product(d_y + own, sources[s] + own, width);
                mean += of[s].share * d_share[s];
            }
            for (int64_t s = 0; s < count; s++) {
                const float *source = sources[s] + own, share = of[s].share;
                float d_dot = share * (d_share[s] - mean) * of[s].inverse, along = of[s].logit * of[s].inverse / width;
                float *d_source = d_sources[s] + own;
                SIMD for (int64_t j = 0; j < width; j++) {
                    d_source[j] = share * d_y[own + j] + d_dot * (query[j] - along * source[j]);
                    d_query[j] += d_dot * source[j];
                }
            }
        }
}
