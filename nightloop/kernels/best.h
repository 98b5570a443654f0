/* The choice of each row's best few, for kernels that choose as they go. best.c says how it works. */
#pragma once
#include <stdint.h>

/* Row r keeps counts[r % period] of its scores. */
void mark_best(uint8_t *best, const float *scores, const int64_t *counts, int64_t rows, int64_t period, int64_t width,
               int64_t threads);
