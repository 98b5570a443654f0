/* Muon's step for one matrix after another, each while it is in the cache.
 *
 * Here X is the tall form of the matrix. A round of Newton-Schulz is X = X p(G), with G = X' X. All the square matrices
 * are symmetric, so half of each is computed.
 */
#include "product.h"
#include "rows.h"

enum { STRIP = 2 * LANES };

/* One thread's room. `x` and `next` are [length, n], and the others [n, n]. Their rows are `down` apart. */
typedef struct {
    float *x, *next, *gram, *factor, *total, *spare;
    int64_t length, n, down;
    int is_bf16;
} room;

/* c [n, n] = a [n, depth] b [depth, n], where that is known to be symmetric. */
static void symmetric_product(room r, float *c, strided a, const float *b, int64_t depth) {
    for (int64_t j = 0; j < r.n; j += STRIP) {
        int64_t columns = least(STRIP, r.n - j);
        product_in(r.is_bf16, c + j, r.down, a, b + j, r.down, j + columns, columns, depth, 0);
        copy_turned(c + j * r.down, r.down, c + j, r.down, j, columns);
    }
}

static void make_gram(room r) { symmetric_product(r, r.gram, (strided){r.x, 1, r.down}, r.x, r.length); }

/* c = a b, for two polynomials in G. */
static void multiply(room r, float *c, const float *a, const float *b) {
    symmetric_product(r, c, (strided){a, r.down, 1}, b, r.n);
}

static float norm(const float *x, int64_t count) { return sqrtf(dot_product(x, x, count)); }

INLINE void scale(float *to, const float *from, float by, int64_t count) {
    SIMD for (int64_t i = 0; i < count; i++) to[i] = by * from[i];
}

/* Takes `factor` from G G to b G + c G G. */
static void weigh_powers(room r, float b, float c) {
    SIMD for (int64_t i = 0; i < r.n * r.down; i++) r.factor[i] = b * r.gram[i] + c * r.factor[i];
}

/* Both ways to run the rounds start from X, G in `gram` and G G in `factor`, and return the last X. Round k has its
 * polynomial's terms at terms[3 k].
 *
 * The next G equals p(G) G p(G), so the rounds can run on G alone, and touch X only at the end. */
static float *rounds_on_gram(room r, const float *terms, int64_t rounds) {
    for (int64_t round = 0; round < rounds; round++, terms += 3) {
        if (round) multiply(r, r.factor, r.gram, r.gram);
        weigh_powers(r, terms[1], terms[2]);
        for (int64_t i = 0; i < r.n; i++) r.factor[i * r.down + i] += terms[0];
        if (round + 1 < rounds) {
            multiply(r, r.spare, r.factor, r.gram);
            multiply(r, r.gram, r.spare, r.factor);
        }
        if (round) multiply(r, r.spare, r.factor, r.total);
        memcpy(r.total, round ? r.spare : r.factor, sizeof(float) * r.n * r.down);
    }
    product(r.next, r.down, (strided){r.x, r.down, 1}, r.total, r.down, r.length, r.n, r.n, 0);
    return r.next;
}

/* Rounding G to bf16 can make its small eigenvalues negative, and those would grow without bound from round to round.
 * So here each round makes its G anew from X. */
static float *rounds_on_matrix(room r, const float *terms, int64_t rounds) {
    for (int64_t round = 0; round < rounds; round++, terms += 3) {
        if (round) {
            make_gram(r);
            multiply(r, r.factor, r.gram, r.gram);
        }
        weigh_powers(r, terms[1], terms[2]);
        scale(r.next, r.x, terms[0], r.length * r.down);
        product_in(r.is_bf16, r.next, r.down, (strided){r.x, r.down, 1}, r.factor, r.down, r.length, r.n, r.n, 1);
        float *former = r.x;
        r.x = r.next, r.next = former;
    }
    return r.x;
}

/* Pushes the singular values of X, which has `rank` of them, towards 1. The result is in `x` or in `next`. */
static float *orthogonalise(room r, const float *terms, int64_t rounds, int64_t rank) {
    int64_t oblong = r.length * r.down, square = r.n * r.down;
    scale(r.x, r.x, 1 / (norm(r.x, oblong) + 1e-7f), oblong);
    make_gram(r);
    multiply(r, r.factor, r.gram, r.gram);

    /* This bounds the largest singular value more tightly than the norm of X did. */
    float stretch = fminf(1 / sqrtf(sqrtf(norm(r.factor, square))), sqrtf(rank));
    scale(r.x, r.x, stretch, oblong);
    scale(r.gram, r.gram, stretch * stretch, square);
    scale(r.factor, r.factor, stretch * stretch * stretch * stretch, square);
    return r.is_bf16 ? rounds_on_matrix(r, terms, rounds) : rounds_on_gram(r, terms, rounds);
}

typedef struct {
    float *weight;
    const float *gradient; /* or none */
    int64_t tall;          /* both are [columns, rows] */
} matrix;

/* Moves `momentum` towards the gradient, and leaves Nesterov's mix of the two in `wide`. Both are [rows, columns]. */
static void look_ahead(float *wide, int64_t wide_down, float *momentum, matrix own, int64_t rows, int64_t columns,
                       float beta) {
    if (!own.gradient) memset(wide, 0, sizeof(float) * rows * wide_down);
    else if (own.tall) copy_turned(wide, wide_down, own.gradient, rows, columns, rows);
    for (int64_t i = 0; i < rows; i++) {
        float *mean = momentum + i * columns, *ahead = wide + i * wide_down;
        const float *gradient = own.gradient && !own.tall ? own.gradient + i * columns : ahead;
        SIMD for (int64_t j = 0; j < columns; j++) {
            mean[j] += (1 - beta) * (gradient[j] - mean[j]);
            ahead[j] = gradient[j] + beta * (mean[j] - gradient[j]);
        }
    }
}

/* The share `kept` of an entry survives the decay, or `kept_growing` if the step takes it away from 0. */
static void descend(float *weight, const float *direction, int64_t down, int64_t rows, int64_t columns, float step,
                    float kept, float kept_growing) {
    for (int64_t i = 0; i < rows; i++, weight += columns, direction += down) {
        SIMD for (int64_t j = 0; j < columns; j++) {
            float share = weight[j] * direction[j] < 0 ? kept_growing : kept;
            weight[j] = share * weight[j] - step * direction[j];
        }
    }
}

/* momentum is [count, rows, columns], with rows <= columns. */
void muon_step(float *momentum, const matrix *matrices, const float *terms, int64_t rounds, int64_t count, int64_t rows,
               int64_t columns, int64_t is_bf16, float beta, float kept, float step, float kept_growing,
               int64_t threads) {
    int64_t n = in_whole_vectors(rows), down = spaced(n), wide_down = spaced(in_whole_vectors(columns));
    int64_t square = n * down, oblong = columns * down;
    PARALLEL for (int64_t task = 0; task < least(threads, count); task++) {
        room r = {.length = columns, .n = n, .down = down, .is_bf16 = is_bf16};
        r.x = scratch(2 * oblong + 4 * square + rows * wide_down), r.next = r.x + oblong;
        r.gram = r.next + oblong, r.factor = r.gram + square, r.total = r.factor + square, r.spare = r.total + square;
        float *wide = r.spare + square;
        for (int64_t index = task; index < count; index += threads) {
            matrix own = matrices[index];
            look_ahead(wide, wide_down, momentum + index * rows * columns, own, rows, columns, beta);
            copy_turned(r.x, down, wide, wide_down, rows, columns);
            const float *direction = orthogonalise(r, terms, rounds, rows);
            if (own.tall) descend(own.weight, direction, down, columns, rows, step, kept, kept_growing);
            else {
                copy_turned(wide, wide_down, direction, down, columns, rows);
                descend(own.weight, wide, wide_down, rows, columns, step, kept, kept_growing);
            }
        }
        free(r.x);
    }
}
