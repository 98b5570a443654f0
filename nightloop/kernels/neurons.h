/* The cells of modules/neurons.py. Where `cells` is a constant, a loop over these functions becomes vector code. */
#pragma once
#include "scalar.h"

#define THRESHOLD 0.5f
#define STEEPNESS 10.0f
#define EACH_CELL for (int64_t i = 0; i < n; i++)

enum { RATE_CELLS, SPIKING_CELLS, INTEGRATING_CELLS };

/* One copy of an inlined loop for each kind of cells, so that no loop has to ask. */
#define WITH_CELLS(cells, loop, ...)                               \
    ((cells) == RATE_CELLS      ? loop(RATE_CELLS, __VA_ARGS__)    \
     : (cells) == SPIKING_CELLS ? loop(SPIKING_CELLS, __VA_ARGS__) \
                                : loop(INTEGRATING_CELLS, __VA_ARGS__))

/* A NaN is no spike, as in torch. */
INLINE float activity_at(int cells, float level, float leak) {
    if (cells == RATE_CELLS) return sigmoid(level - THRESHOLD);
    float potential = cells == SPIKING_CELLS ? level * leak : level;
    return potential > THRESHOLD ? 1.0f : 0.0f;
}

INLINE float surrogate(float potential) {
    float root = 1 + STEEPNESS * fabsf(potential - THRESHOLD);
    return 1 / (root * root);
}

typedef struct {
    float level, leak;
} cell_gradients;

/* The gradients that follow from that of the activity, for a cell that carries nothing. */
INLINE cell_gradients through_cell(int cells, float d_activity, float activity, float level, float leak) {
    if (cells == RATE_CELLS) return (cell_gradients){.level = d_activity * activity * (1 - activity)};
    float d_potential = d_activity * surrogate(level * leak);
    return (cell_gradients){.level = d_potential * leak, .leak = d_potential * level};
}
