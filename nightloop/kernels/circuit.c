/* A brain's response to T drives, and its gradients: modules/circuit.py in one call each way.
 *
 * Between two sweeps, each row of the batch takes a few passes over its own n cells, which stay in the cache. All that
 * is kept for the way back is each cell's level after every sweep.
 */
#include "neurons.h"
#include "sweep.h"

#define EPSILON 1e-6f

/* A band of rows has one sum for the gains' gradient. Each thread takes whole bands, with scratch rows of its own. */
enum { ROWS_A_BAND = 4, SCRATCH_ROWS = 2 };
#define EACH_ROW                                                                                        \
    PARALLEL for (int64_t thread = 0; thread < threads; thread++)                                       \
        for (int64_t band = thread; band * ROWS_A_BAND < batch; band += threads)                        \
            for (int64_t b = band * ROWS_A_BAND; b < least(batch, (band + 1) * ROWS_A_BAND); b++)

enum { SPIKE_VIEW, RATE_VIEW, CURRENT_VIEW };

typedef struct {
    int64_t batch, length, n, sweeps, cells, view, normalise, is_bf16;
    int64_t first_method, method, back_method; /* of the sweeps; NO_SWEEP without edges */
} circuit_shape;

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

static void load_row(float *restrict to, const void *from, int64_t row, int64_t n, int is_bf16) {
    if (!is_bf16) {
        memcpy(to, (const float *)from + row * n, n * sizeof(float));
        return;
    }
    const uint16_t *halves = (const uint16_t *)from + row * n;
    SIMD EACH_CELL {
        uint32_t bits = (uint32_t)halves[i] << 16;
        memcpy(to + i, &bits, sizeof bits);
    }
}

static void store_row(void *to, int64_t row, const float *restrict from, int64_t n, int is_bf16) {
    if (!is_bf16) {
        memcpy((float *)to + row * n, from, n * sizeof(float));
        return;
    }
    uint16_t *halves = (uint16_t *)to + row * n;
    SIMD EACH_CELL {
        uint32_t bits;
        memcpy(&bits, from + i, sizeof bits);
        uint32_t to_nearest_even = bits + 0x7fff + (bits >> 16 & 1);
        halves[i] = (from[i] == from[i] ? to_nearest_even : 0x7fc00000u) >> 16;
    }
}

static moments moments_of(const float *x, int64_t n, int normalise) {
    if (!normalise) return (moments){0, 1};
    float sum = 0, squares = 0;
    SIMD_SUM(sum) EACH_CELL sum += x[i];
    float mean = sum / n;
    SIMD_SUM(squares) EACH_CELL squares += (x[i] - mean) * (x[i] - mean);
    return (moments){mean, 1 / sqrtf(squares / n + EPSILON)};
}

/* Turns the gradient of `weight * normalised x` into that of x, in place. Returns the gradient of the weight. */
static float through_norm(float *restrict d, const float *restrict x, moments of_x, float weight, int64_t n,
                          int normalise) {
    float sum = 0, along = 0;
    SIMD_SUM(sum, along) EACH_CELL {
        sum += d[i];
        along += d[i] * (x[i] - of_x.mean) * of_x.scale;
    }
    float shift = normalise ? sum / n : 0, slope = normalise ? along / n * of_x.scale : 0;
    SIMD EACH_CELL d[i] = weight * of_x.scale * (d[i] - shift - slope * (x[i] - of_x.mean));
    return along;
}

INLINE float after_reset(float level) { return level > THRESHOLD ? 0 : level; }

static void look(float *restrict seen, const float *restrict activity, const float *restrict level, notes *noted,
                 const circuit_shape *s, float analog) {
    int64_t n = s->n;
    if (s->view == RATE_VIEW) {
        SIMD EACH_CELL seen[i] = activity[i] + analog * sigmoid(4 * (level[i] - THRESHOLD));
        return;
    }
    moments own = noted->level = moments_of(level, n, s->normalise);
    SIMD EACH_CELL seen[i] = activity[i] + analog * own.scale * (level[i] - own.mean);
}

/* Runs the drives [begin, end). `levels` is [length, sweeps, batch, n], and `raw` and `view` are [batch, length, n], in
 * fp32 or bf16. `activities` and `membranes` come as they were before those drives, and are left as they are after. */
void circuit_forward(void *view, float *levels, float *last_drives, notes *all_notes, float *activities,
                     float *membranes, const void *raw, const float *driven, const float *gain, const factors *f,
                     EDGES(first_), EDGES(), float *sweep_room, float *room, const circuit_shape *s, int64_t begin,
                     int64_t end, int64_t threads) {
    int64_t n = s->n, batch = s->batch;
    float strength = f->strength, leak = f->leak;
    for (int64_t step = begin * s->sweeps; step < end * s->sweeps; step++) {
        int64_t t = step / s->sweeps, sweep = step % s->sweeps;
        float *currents = levels + step * batch * n;
        if (step)
            sweep_by(s->method, currents, activities, gain, starts, edges, weights, sweep_room, n, batch, threads);
        else
            sweep_by(s->first_method, currents, activities, gain, first_starts, first_edges, first_weights, sweep_room,
                     n, batch, threads);
        EACH_ROW {
            int64_t row = b * s->length + t;
            float *level = currents + b * n, *activity = activities + b * n;
            float *seen = room + thread * SCRATCH_ROWS * n, *drive = t == s->length - 1 ? last_drives + b * n : seen;
            notes *noted = all_notes + row;
            load_row(drive, raw, row, n, s->is_bf16);
            if (sweep == 0) noted->drive = moments_of(drive, n, s->normalise);
            moments own = noted->drive;
            SIMD EACH_CELL drive[i] = (drive[i] - own.mean) * own.scale * strength * driven[i];
            if (s->cells == INTEGRATING_CELLS) {
                float *membrane = membranes + b * n;
                SIMD EACH_CELL {
                    level[i] = membrane[i] + leak * (level[i] + drive[i] - membrane[i]);
                    membrane[i] = after_reset(level[i]);
                }
            } else {
                SIMD EACH_CELL level[i] += drive[i];
            }
            noted->firing += fire(activity, level, s->cells, leak, n);
            if (sweep < s->sweeps - 1) continue;
            if (s->view != SPIKE_VIEW) look(seen, activity, level, noted, s, f->analog);
            store_row(view, row, s->view == SPIKE_VIEW ? activity : seen, n, s->is_bf16);
        }
    }
}

/* Turns the view's gradient into the level's, through the smooth part alone. Returns the gradient of its weight. */
static float through_view(float *restrict d, const float *restrict level, const notes *noted, const circuit_shape *s,
                          float analog) {
    int64_t n = s->n;
    float d_analog = 0;
    if (s->view == CURRENT_VIEW) return through_norm(d, level, noted->level, analog, n, s->normalise);
    if (s->view == SPIKE_VIEW) memset(d, 0, n * sizeof(float));
    else {
        SIMD_SUM(d_analog) EACH_CELL {
            float smooth = sigmoid(4 * (level[i] - THRESHOLD));
            d_analog += d[i] * smooth;
            d[i] *= 4 * analog * smooth * (1 - smooth);
        }
    }
    return d_analog;
}

/* Turns `d` into the gradient of the current, and `d_membrane` into that of the membrane before this sweep. That
 * membrane is `earlier`, reset wherever it is above `reset_above`. Returns the leak's gradient. */
static float through_membranes(float *restrict d, float *restrict d_membrane, const float *d_activity,
                               const float *level, const float *earlier, float reset_above, float d_firing, float leak,
                               int64_t n) {
    float d_leak = 0;
    SIMD_SUM(d_leak) EACH_CELL {
        float d_spike = d_activity[i] + d_firing - d_membrane[i] * level[i];
        float d_level = d[i] + d_spike * surrogate(level[i]) + (level[i] > THRESHOLD ? 0 : d_membrane[i]);
        d_leak += d_level * (level[i] - (earlier[i] > reset_above ? 0 : earlier[i]));
        d_membrane[i] = d_level * (1 - leak);
        d[i] = d_level * leak;
    }
    return d_leak / leak;
}

/* Turns the gradient at the edges' sources into that of their activity. */
static void through_gain(float *restrict d, float *restrict d_gain, const float *activity, const float *gain,
                         int64_t n) {
    SIMD EACH_CELL {
        d_gain[i] += d[i] * activity[i];
        d[i] *= gain[i];
    }
}

/* `d_activities` and `d_membranes` come as they are after the drives, and are left as they are before. `d_drives` comes
 * as the last drive's gradient. `d_gains` gets a sum for each band, and `d_factors` one for each row. */
void circuit_backward(void *d_raw, float *d_activities, float *d_membranes, float *d_gains, factors *d_factors,
                      float *d_drives, const void *d_view, const float *d_firing, float *d_currents,
                      const float *levels, const notes *all_notes, const void *raw, const float *driven,
                      const float *first_activities, const float *first_membranes, const float *gain, const factors *f,
                      EDGES(), float *sweep_room, float *room, const circuit_shape *s, int64_t begin, int64_t end,
                      int64_t threads) {
    int64_t n = s->n, batch = s->batch, last = s->length * s->sweeps - 1;
    for (int64_t step = end * s->sweeps - 1; step >= begin * s->sweeps; step--) {
        int64_t t = step / s->sweeps, sweep = step % s->sweeps;
        EACH_ROW {
            int64_t row = b * s->length + t;
            const float *level = levels + (step * batch + b) * n;
            float *d = d_currents + b * n, *d_activity = d_activities + b * n, *d_drive = d_drives + b * n;
            float *activity = room + thread * SCRATCH_ROWS * n, *d_own = activity + n;
            fire(activity, level, s->cells, f->leak, n);
            if (gain && step < last) through_gain(d_activity, d_gains + band * n, activity, gain, n);
            if (sweep == s->sweeps - 1) {
                load_row(d, d_view, row, n, s->is_bf16);
                SIMD EACH_CELL d_activity[i] += d[i];
                d_factors[b].analog += through_view(d, level, all_notes + row, s, f->analog);
            } else memset(d, 0, n * sizeof(float));

            if (s->cells == INTEGRATING_CELLS) {
                const float *earlier = step ? level - batch * n : first_membranes + b * n;
                d_factors[b].leak += through_membranes(d, d_membranes + b * n, d_activity, level, earlier,
                                                       step ? THRESHOLD : INFINITY, *d_firing, f->leak, n);
            } else d_factors[b].leak += through_cells(d, d_activity, activity, level, *d_firing, s->cells, f->leak, n);

            if (sweep > 0) {
                SIMD EACH_CELL d_drive[i] += d[i];
                continue;
            }
            if (s->sweeps > 1 || step == last) {
                SIMD EACH_CELL {
                    d_own[i] = (d_drive[i] + d[i]) * driven[i];
                    d_drive[i] = 0;
                }
            } else {
                SIMD EACH_CELL d_own[i] = d[i] * driven[i];
            }
            float *drive = activity; /* which has served */
            load_row(drive, raw, row, n, s->is_bf16);
            d_factors[b].strength += through_norm(d_own, drive, all_notes[row].drive, f->strength, n, s->normalise);
            store_row(d_raw, row, d_own, n, s->is_bf16);
        }
        sweep_by(s->back_method, d_activities, d_currents, NULL, starts, edges, weights, sweep_room, n, batch, threads);
    }
    if (!gain || begin > 0) return;
    EACH_ROW through_gain(d_activities + b * n, d_gains + band * n, first_activities + b * n, gain, n);
}
