/* The sweep, for kernels that run many of them. sweep.c describes its methods, and sparse.py lays out their edges. */
#pragma once
#include <stdint.h>

enum { NO_SWEEP, BY_PAIRS, BY_ROWS, BY_SPIKES, BY_TILES };

/* The parameters that hold a graph's edges, as one method wants them. */
#define EDGES(prefix) const int32_t *prefix##starts, const void *prefix##edges, const float *prefix##weights

/* An array [batch, n] that will be needed after a sweep, which fetches it from memory as it works. */
typedef struct {
    const void *at;
    int64_t row_bytes, cell_bytes;
} upcoming;

/* `next` is a list that ends with an `at` of NULL. */
void sweep_before(const upcoming *next, int64_t method, float *y, const float *x, const float *gain, EDGES(),
                  float *room, int64_t n, int64_t batch, int64_t threads);
