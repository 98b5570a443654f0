/* A brain's pass over its drives, for kernels that take it a few drives at a time. circuit.py fills the structs. */
#pragma once
#include "sweep.h"

/* A method of sweep.h with its edges. Without edges it is NO_SWEEP. */
typedef struct {
    int64_t method;
    const int32_t *starts;
    const void *edges;
    const float *weights;
} sweeper;

typedef struct {
    float strength, leak, analog;
} factors;

/* x is normalised as (x - mean) * scale. */
typedef struct {
    float mean, scale;
} moments;

/* What is noted for each row and drive. */
typedef struct {
    moments drive, level;
    float firing;
} notes;

typedef struct {
    int64_t batch, length, n, sweeps, cells, view, normalise, is_bf16;
    sweeper first, later, back;
    const float *driven;
    const float *first_activities, *first_membranes, *gain;
    const factors *factors;
    void *raw, *views;             /* [batch, length, n], in fp32 or bf16 */
    float *levels;                 /* [length, sweeps, batch, n] */
    notes *notes;                  /* [batch, length] */
    float *last_drives;            /* [batch, n] */
    float *activities, *membranes; /* [batch, n], after the drives that have been run */
    float *sweep_room, *room;
} circuit;

typedef struct {
    void *raw, *views;
    float *activities, *membranes; /* before the drives that have been gone back through */
    float *gains;                  /* a sum for each band of rows */
    factors *factors;              /* a sum for each row */
    float *drives;                 /* it comes as the last drive's gradient */
    const float *firing;
    float *currents;
} circuit_gradients;

/* Each takes the drives [begin, end). */
void circuit_forward(const circuit *c, int64_t begin, int64_t end, int64_t threads);
void circuit_backward(const circuit *c, const circuit_gradients *d, int64_t begin, int64_t end, int64_t threads);
