/* The Elman cell, whose steps are far too small to pay for a call into torch each. */
#include "product.h"

/* sums += rows [count, width] times a square matrix. Unlike `product`, it is quick for a row or two. */
INLINE void add_product(float *sums, const float *rows, const float *matrix, int64_t count, int64_t width) {
    enum { RUN = 8 };
    int64_t j = 0;
    for (; count < 4 && j + RUN * LANES <= width; j += RUN * LANES)
        for (int64_t row = 0; row < count * width; row += width) {
            vector *to = (vector *)(sums + row + j), run[RUN];
            for (int r = 0; r < RUN; r++) run[r] = to[r];
            for (int64_t i = 0; i < width; i++)
                for (int r = 0; r < RUN; r++) run[r] += rows[row + i] * ((const vector *)(matrix + i * width + j))[r];
            for (int r = 0; r < RUN; r++) to[r] = run[r];
        }
    product(sums + j, width, (strided){rows, width, 1}, matrix + j, width, count, width - j, width, 1);
}

INLINE void activate_in_place(int kind, float *x, float *slopes, int64_t count) {
    SIMD for (int64_t i = 0; i < count; i++) {
        activated own = activate(kind, x[i]);
        x[i] = own.value, slopes[i] = own.slope;
    }
}

/* h = act(drive + h W). h is [1 + length, batch, width], in whole vectors, and comes as the first h and the drives. */
void elman_forward(float *h, float *slopes, const float *weight, int64_t length, int64_t batch, int64_t width,
                   int64_t kind, int64_t threads) {
    PARALLEL for (int64_t first = 0; first < batch; first += TALL)
        for (int64_t t = 0, count = least(TALL, batch - first); t < length; t++) {
            int64_t at = (t * batch + first) * width;
            add_product(h + at + batch * width, h + at, weight, count, width);
            WITH_KIND(kind, activate_in_place, h + at + batch * width, slopes + at, count * width);
        }
}

/* d comes as the gradients of the states, and leaves as those of the first state and the drives. */
void elman_backward(float *d, const float *slopes, const float *transposed, int64_t length, int64_t batch,
                    int64_t width, int64_t threads) {
    PARALLEL for (int64_t first = 0; first < batch; first += TALL)
        for (int64_t t = length, count = least(TALL, batch - first); t--;) {
            int64_t at = (t * batch + first) * width;
            float *after = d + at + batch * width;
            SIMD for (int64_t i = 0; i < count * width; i++) after[i] *= slopes[at + i];
            add_product(d + at, after, transposed, count, width);
        }
}
