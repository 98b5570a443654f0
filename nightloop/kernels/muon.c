/* Muon's step for one matrix after another, each while it is in the cache.
 *
 * A round of Newton-Schulz is X = p(G) X with G = X X', which makes the next G equal to p(G) G p(G). So the rounds can
 * run on G alone, and X is touched only at the two ends. All those matrices are symmetric, so half of each is computed.
 */
#include "product.h"

enum { STRIP = 2 * LANES };

/* c [n, n] = a [n, depth] b [depth, n], where that is known to be symmetric. */
static void symmetric_product(float *c, strided a, const float *b, int64_t n, int64_t down, int64_t depth) {
    for (int64_t j = 0; j < n; j += STRIP) {
        int64_t columns = least(STRIP, n - j);
        product(c + j, down, a, b + j, down, j + columns, columns, depth, 0);
        copy_turned(c + j * down, down, c + j, down, j, columns);
    }
}

static float norm(const float *x, int64_t count) {
    float squares = 0;
    SIMD_SUM(squares) for (int64_t i = 0; i < count; i++) squares += x[i] * x[i];
    return sqrtf(squares);
}

typedef struct {
    float *weight;
    const float *gradient; /* or none */
    int64_t tall;          /* both are [columns, rows] */
} matrix;

/* momentum is [count, rows, columns], with rows <= columns. Round r has the polynomial's terms at terms[3 r].
 * The share `kept` of an entry survives the decay, or `kept_growing` if the step takes it away from 0. */
void muon_step(float *momentum, const matrix *matrices, const float *terms, int64_t rounds, int64_t count, int64_t rows,
               int64_t columns, float beta, float kept, float step, float kept_growing, int64_t threads) {
    /* One vector more, or rows a power of two apart would evict each other. */
    int64_t n = in_whole_vectors(rows), down = n + LANES, wide = in_whole_vectors(columns), x_down = wide + LANES;
    int64_t square = n * down, oblong = greatest(n * x_down, columns * down);
    PARALLEL for (int64_t task = 0; task < least(threads, count); task++) {
        float *x = scratch(3 * oblong + 4 * square), *turned = x + oblong, *direction = turned + oblong;
        float *gram = direction + oblong, *factor = gram + square, *total = factor + square, *spare = total + square;
        for (int64_t index = task; index < count; index += threads) {
            matrix own = matrices[index];
            if (!own.gradient) memset(x, 0, sizeof(float) * oblong);
            else if (own.tall) copy_turned(x, x_down, own.gradient, rows, columns, rows);
            else copy_rows(x, x_down, own.gradient, columns, rows, columns);
            for (int64_t i = 0; i < rows; i++) {
                float *mean = momentum + (index * rows + i) * columns, *row = x + i * x_down;
                SIMD for (int64_t j = 0; j < columns; j++) {
                    mean[j] += (1 - beta) * (row[j] - mean[j]);
                    row[j] += beta * (mean[j] - row[j]);
                }
            }
            float shrink = 1 / (norm(x, n * x_down) + 1e-7f), stretch = 1;
            SIMD for (int64_t i = 0; i < n * x_down; i++) x[i] *= shrink;
            copy_turned(turned, down, x, x_down, n, columns);
            symmetric_product(gram, (strided){x, x_down, 1}, turned, n, down, columns);
#define TIMES(c, a, b) symmetric_product(c, (strided){a, down, 1}, b, n, down, n)
            for (int64_t round = 0; round < rounds; round++) {
                TIMES(factor, gram, gram);
                float a = terms[3 * round], b = terms[3 * round + 1], c = terms[3 * round + 2];
                if (round == 0) {
                    stretch = fminf(1 / sqrtf(sqrtf(norm(factor, square))), sqrtf(rows));
                    float twice = stretch * stretch;
                    SIMD for (int64_t i = 0; i < square; i++) gram[i] *= twice, factor[i] *= twice * twice;
                }
                SIMD for (int64_t i = 0; i < square; i++) factor[i] = b * gram[i] + c * factor[i];
                for (int64_t i = 0; i < n; i++) factor[i * down + i] += a;
                if (round + 1 < rounds) TIMES(spare, factor, gram), TIMES(gram, spare, factor);
                if (round) TIMES(spare, factor, total);
                memcpy(total, round ? spare : factor, sizeof(float) * square);
            }
            int64_t lines = own.tall ? columns : rows, length = own.tall ? rows : columns;
            int64_t line = own.tall ? down : x_down;
            if (own.tall) product(direction, down, (strided){turned, down, 1}, total, down, columns, n, rows, 0);
            else product(direction, x_down, (strided){total, down, 1}, x, x_down, rows, wide, rows, 0);
            for (int64_t i = 0; i < lines; i++) {
                float *weights = own.weight + i * length, size = step * stretch, *along = direction + i * line;
                SIMD for (int64_t j = 0; j < length; j++) {
                    float share = weights[j] * along[j] < 0 ? kept_growing : kept;
                    weights[j] = share * weights[j] - size * along[j];
                }
            }
        }
        free(x);
    }
}
