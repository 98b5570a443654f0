/* The sweep, for kernels that run many of them. sweep.c describes its methods, and sparse.py lays out their edges. */
#pragma once
#include <stdint.h>

enum { NO_SWEEP, BY_PAIRS, BY_ROWS, BY_SPIKES, BY_TILES };

/* The parameters that hold a graph's edges, as one method wants them. */
#define EDGES(prefix) const int32_t *prefix##starts, const void *prefix##edges, const float *prefix##weights

void sweep_by(int64_t method, float *y, const float *x, const float *gain, EDGES(), float *room, int64_t n,
              int64_t batch, int64_t threads);
