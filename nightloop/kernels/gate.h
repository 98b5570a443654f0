/* One hidden unit of an MLP, as `mlp_hidden` defines it. */
#pragma once
#include "scalar.h"

typedef struct {
    float value, by_up, by_gate; /* and its slopes */
} hidden_unit;

INLINE hidden_unit plain_unit(int kind, float up) {
    activated unit = activate(kind, up);
    return (hidden_unit){.value = unit.value, .by_up = unit.slope};
}

/* The gate is clamped from above at `limit`, and `up` from both sides. A NaN passes. */
INLINE hidden_unit gated_unit(int kind, float up, float gate, float limit) {
    activated open = activate(kind, gate > limit ? limit : gate);
    float passed = fabsf(up) > limit ? copysignf(limit, up) : up;
    return (hidden_unit){
        .value = open.value * passed,
        .by_up = fabsf(up) > limit ? 0 : open.value,
        .by_gate = gate > limit ? 0 : open.slope * passed,
    };
}
