/* Each row's best few, with no sorting: a bar is bisected until just enough scores reach it. Ties go to the earlier. */
#include "best.h"

#include "scalar.h"

void mark_best(uint8_t *best, const float *scores, const int64_t *counts, int64_t rows, int64_t period, int64_t width,
               int64_t threads) {
    PARALLEL for (int64_t band = 0; band < rows; band += BAND) {
        int32_t *ranks = (int32_t *)scratch(width);
        for (int64_t row = band; row < least(band + BAND, rows); row++) {
            SIMD for (int64_t j = 0; j < width; j++) { /* integers in the order of the floats, with one zero */
                union {
                    float value;
                    int32_t bits;
                } score = {scores[row * width + j]};
                ranks[j] = score.bits < 0 ? -(score.bits & INT32_MAX) : score.bits;
            }
            int64_t wanted = counts[row % period], low = INT32_MIN, high = INT32_MAX;
            int32_t above = 0; /* how many exceed `high`; at least `wanted` exceed `low` */
            while (above < wanted && high - low > 1) {
                int32_t bar = (low + high) >> 1, count = 0;
                SIMD_SUM(count) for (int64_t j = 0; j < width; j++) count += ranks[j] > bar;
                if (count > wanted) low = bar;
                else high = bar, above = count;
            }
            SIMD for (int64_t j = 0; j < width; j++) best[row * width + j] = ranks[j] > (int32_t)high;
            for (int64_t j = 0; j < width && above < wanted; j++)
                if (ranks[j] == high) best[row * width + j] = 1, above++;
        }
        free(ranks);
    }
}
