/* The cells of modules/neurons.py, n at a time. */
#pragma once
#include "scalar.h"

#define THRESHOLD 0.5f
#define STEEPNESS 10.0f
#define EACH_CELL for (int64_t i = 0; i < n; i++)

enum { RATE_CELLS, SPIKING_CELLS, INTEGRATING_CELLS };

/* Gives the cells' activity at these levels, and returns its sum. A NaN is no spike, as in torch. */
static float fire(float *restrict activity, const float *restrict level, int cells, float leak, int64_t n) {
    float sum = 0, scale = cells == SPIKING_CELLS ? leak : 1;
    if (cells == RATE_CELLS) {
        SIMD_SUM(sum) EACH_CELL sum += activity[i] = sigmoid(level[i] - THRESHOLD);
    } else {
        SIMD_SUM(sum) EACH_CELL sum += activity[i] = level[i] * scale > THRESHOLD ? 1.0f : 0.0f;
    }
    return sum;
}

INLINE float surrogate(float potential) {
    float root = 1 + STEEPNESS * fabsf(potential - THRESHOLD);
    return 1 / (root * root);
}

/* For cells that carry nothing, adds to `d` what reaches the level through the activity. Gives the leak's gradient. */
static float through_cells(float *restrict d, const float *d_activity, const float *activity, const float *level,
                           float d_firing, int cells, float leak, int64_t n) {
    float d_leak = 0;
    if (cells == RATE_CELLS) {
        SIMD EACH_CELL d[i] += (d_activity[i] + d_firing) * activity[i] * (1 - activity[i]);
        return 0;
    }
    SIMD_SUM(d_leak) EACH_CELL {
        float d_potential = (d_activity[i] + d_firing) * surrogate(level[i] * leak);
        d[i] += d_potential * leak;
        d_leak += d_potential * level[i];
    }
    return d_leak;
}
