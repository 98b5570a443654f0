/* A brain's response to T drives, and its gradients: modules/circuit.py in one call each way.
 *
 * Between two sweeps, each row of the batch takes a few passes over its own n cells, which stay in the cache. All that
 * is kept for the way back is each cell's level after every sweep.
 */
#include "circuit.h"

#include "bf16.h"
#include "neurons.h"
#include "threads.h"

#define EPSILON 1e-6f

/* A band of rows has one sum for the gains' gradient. Each thread takes whole bands, with scratch rows of its own. */
enum { ROWS_A_BAND = 4, SCRATCH_ROWS = 2 };
#define EACH_ROW_OF_THREAD                                                      \
    for (int64_t band = thread; band * ROWS_A_BAND < c->batch; band += threads) \
        for (int64_t b = band * ROWS_A_BAND; b < least(c->batch, (band + 1) * ROWS_A_BAND); b++)

/* NO_VIEW is that of every sweep but a drive's last. */
enum { SPIKE_VIEW, RATE_VIEW, CURRENT_VIEW, NO_VIEW };
#define WITH_VIEW(view, loop, ...)                              \
    ((view) == SPIKE_VIEW     ? loop(SPIKE_VIEW, __VA_ARGS__)   \
     : (view) == RATE_VIEW    ? loop(RATE_VIEW, __VA_ARGS__)    \
     : (view) == CURRENT_VIEW ? loop(CURRENT_VIEW, __VA_ARGS__) \
                              : loop(NO_VIEW, __VA_ARGS__))

/* Row b of the batch, in one sweep. `step` counts the sweeps of all drives. */
typedef struct {
    int64_t b, step, view;
    int is_first_sweep;
    int64_t offset; /* of its drive and its view, in arrays [batch, length, n] */
    float *level;
    notes *noted;
} place;

static place place_of(const circuit *c, int64_t b, int64_t step) {
    int64_t row = b * c->length + step / c->sweeps, sweep = step % c->sweeps;
    return (place){
        .b = b,
        .step = step,
        .view = sweep == c->sweeps - 1 ? c->view : NO_VIEW,
        .is_first_sweep = sweep == 0,
        .offset = row * c->n,
        .level = c->levels + (step * c->batch + b) * c->n,
        .noted = c->notes + row,
    };
}

static void sweep(const circuit *c, const sweeper *by, const upcoming *next, float *y, const float *x,
                  const float *gain, int64_t threads) {
    sweep_before(next, by->method, y, x, gain, by->starts, by->edges, by->weights, c->sweep_room, c->n, c->batch,
                 threads);
}

static upcoming levels_of(const circuit *c, int64_t step) {
    return (upcoming){c->levels + step * c->batch * c->n, c->n * sizeof(float), sizeof(float)};
}

/* A step's part of an array [batch, length, n]. */
static upcoming part_of(const circuit *c, const void *array, int64_t step) {
    int64_t size = c->is_bf16 ? sizeof(uint16_t) : sizeof(float);
    return (upcoming){(const char *)array + step / c->sweeps * c->n * size, c->length * c->n * size, size};
}

/* Of the n entries of x from `offset` on. */
INLINE moments moments_of(int is_bf16, const circuit *c, const void *x, int64_t offset) {
    if (!c->normalise) return (moments){0, 1};
    int64_t n = c->n;
    float sum = 0, squares = 0;
    SIMD_SUM(sum) EACH_CELL sum += load(is_bf16, x, offset + i);
    float mean = sum / n;
    SIMD_SUM(squares) EACH_CELL {
        float centred = load(is_bf16, x, offset + i) - mean;
        squares += centred * centred;
    }
    return (moments){mean, 1 / sqrtf(squares / n + EPSILON)};
}

INLINE float normalised(float x, moments of_x) { return (x - of_x.mean) * of_x.scale; }

INLINE float smooth_rate(float level) { return sigmoid(4 * (level - THRESHOLD)); }

/* Turns the currents from the edges into the levels, and gives the cells' activity. */
INLINE void excite(int cells, int is_bf16, const circuit *c, place at) {
    int64_t n = c->n;
    const void *raw = c->raw;
    const float *driven = c->driven;
    float *level = at.level, *activity = c->activities + at.b * n;
    float *membrane = cells == INTEGRATING_CELLS ? c->membranes + at.b * n : NULL;
    float strength = c->factors->strength, leak = c->factors->leak, firing = 0;
    moments of_drive = at.noted->drive;
    SIMD_SUM(firing) EACH_CELL {
        float own = level[i] + normalised(load(is_bf16, raw, at.offset + i), of_drive) * strength * driven[i];
        if (cells == INTEGRATING_CELLS) {
            own = membrane[i] + leak * (own - membrane[i]);
            membrane[i] = own > THRESHOLD ? 0 : own;
        }
        level[i] = own;
        firing += activity[i] = activity_at(cells, own, leak);
    }
    at.noted->firing += firing;
}

INLINE void look(int view, int is_bf16, const circuit *c, place at) {
    if (view == NO_VIEW) return;
    if (view == CURRENT_VIEW) at.noted->level = moments_of(0, c, at.level, 0);
    int64_t n = c->n;
    void *views = c->views;
    const float *activity = c->activities + at.b * n;
    float analog = c->factors->analog;
    moments of_level = at.noted->level;
    SIMD EACH_CELL {
        float seen = activity[i];
        if (view == RATE_VIEW) seen += analog * smooth_rate(at.level[i]);
        if (view == CURRENT_VIEW) seen += analog * normalised(at.level[i], of_level);
        store(is_bf16, views, at.offset + i, seen);
    }
}

static void keep_last_drive(const circuit *c, place at) {
    int64_t n = c->n;
    float *drive = c->last_drives + at.b * n;
    load_span(c->is_bf16, drive, c->raw, at.offset, n);
    SIMD EACH_CELL drive[i] = normalised(drive[i], at.noted->drive) * c->factors->strength * c->driven[i];
}

INLINE void row_forward(int is_bf16, const circuit *c, place at) {
    if (at.is_first_sweep) at.noted->drive = moments_of(is_bf16, c, c->raw, at.offset);
    WITH_CELLS(c->cells, excite, is_bf16, c, at);
    WITH_VIEW(at.view, look, is_bf16, c, at);
}

static void rows_forward(const circuit *c, int64_t step, int64_t thread, int64_t threads) {
    EACH_ROW_OF_THREAD {
        place at = place_of(c, b, step);
        WITH_PRECISION(c->is_bf16, row_forward, c, at);
        if (step == c->length * c->sweeps - 1) keep_last_drive(c, at);
    }
}

void circuit_forward(const circuit *c, int64_t begin, int64_t end, int64_t threads) {
    for (int64_t step = begin * c->sweeps; step < end * c->sweeps; step++) {
        upcoming next[] = {levels_of(c, step), part_of(c, c->raw, step), part_of(c, c->views, step), {NULL}};
        float *currents = c->levels + step * c->batch * c->n;
        sweep(c, step ? &c->later : &c->first, next, currents, c->activities, c->gain, threads);
        ON_EACH_THREAD(rows_forward(c, step, thread, threads));
    }
}

/* The way back through `weight * normalised x`. `along` is the weight's gradient. */
typedef struct {
    float factor, shift, slope, mean, along;
} norm_slopes;

/* `sum` is that of the result's gradient, and `along` that of its products with the normalised x. */
INLINE norm_slopes slopes_of(const circuit *c, moments of_x, float weight, float sum, float along) {
    return (norm_slopes){
        .factor = weight * of_x.scale,
        .shift = c->normalise ? sum / c->n : 0,
        .slope = c->normalise ? along / c->n * of_x.scale : 0,
        .mean = of_x.mean,
        .along = along,
    };
}

INLINE float through_norm(norm_slopes norm, float d, float x) {
    return norm.factor * (d - norm.shift - norm.slope * (x - norm.mean));
}

INLINE norm_slopes slopes_of_view(int is_bf16, const circuit *c, const void *d_views, place at) {
    int64_t n = c->n;
    moments of_level = at.noted->level;
    float sum = 0, along = 0;
    SIMD_SUM(sum, along) EACH_CELL {
        float d_seen = load(is_bf16, d_views, at.offset + i);
        sum += d_seen;
        along += d_seen * normalised(at.level[i], of_level);
    }
    return slopes_of(c, of_level, c->factors->analog, sum, along);
}

/* The gains with which a row's activity went along the edges, and the sums of their gradients. */
typedef struct {
    const float *values;
    float *d;
} gains;

/* From the gradients of the view, of the membranes and at the edges' sources, to that of the currents. */
INLINE void through_cells(int cells, int view, int is_bf16, const circuit *c, const circuit_gradients *d, place at,
                          gains gain) {
    int64_t n = c->n;
    const void *d_views = d->views;
    const float *d_source = d->activities + at.b * n;
    float *d_current = d->currents + at.b * n, *d_membrane = d->membranes + at.b * n;
    float leak = c->factors->leak, analog = c->factors->analog, d_firing = *d->firing, d_leak = 0, d_analog = 0;

    /* The membrane before this sweep is `earlier`, reset wherever that is above `reset_above`. */
    const float *earlier = NULL;
    if (cells == INTEGRATING_CELLS) earlier = at.step ? at.level - c->batch * n : c->first_membranes + at.b * n;
    float reset_above = at.step ? THRESHOLD : INFINITY;
    norm_slopes norm = {0};
    if (view == CURRENT_VIEW) norm = slopes_of_view(is_bf16, c, d_views, at);

    SIMD_SUM(d_leak, d_analog) EACH_CELL {
        float level = at.level[i], activity = activity_at(cells, level, leak);
        float d_seen = view == NO_VIEW ? 0 : load(is_bf16, d_views, at.offset + i);
        float d_activity = d_source[i] * gain.values[i] + d_seen + d_firing;
        gain.d[i] += d_source[i] * activity;

        float d_level = view == CURRENT_VIEW ? through_norm(norm, d_seen, level) : 0;
        if (view == RATE_VIEW) {
            float smooth = smooth_rate(level);
            d_analog += d_seen * smooth;
            d_level = d_seen * 4 * analog * smooth * (1 - smooth);
        }
        if (cells == INTEGRATING_CELLS) {
            float d_after = d_membrane[i], before = earlier[i] > reset_above ? 0 : earlier[i];
            d_level += (d_activity - d_after * level) * surrogate(level) + (level > THRESHOLD ? 0 : d_after);
            d_leak += d_level * (level - before);
            d_membrane[i] = d_level * (1 - leak);
            d_current[i] = d_level * leak;
        } else {
            d_leak += through_cell(cells, d_activity, activity, level, leak).leak;
            d_current[i] = d_level + through_cell(cells, d_activity, activity, level, leak).level;
        }
    }
    d->factors[at.b].leak += cells == INTEGRATING_CELLS ? d_leak / leak : d_leak;
    d->factors[at.b].analog += view == CURRENT_VIEW ? norm.along : d_analog;
}

INLINE void through_view(int view, int is_bf16, const circuit *c, const circuit_gradients *d, place at, gains gain) {
    WITH_CELLS(c->cells, through_cells, view, is_bf16, c, d, at, gain);
}

/* From the gradient of a drive as it reached the cells, to that of the raw one. */
INLINE void through_drive(int is_bf16, const circuit *c, const circuit_gradients *d, place at, const float *d_drive) {
    int64_t n = c->n;
    const void *raw = c->raw;
    void *d_raw = d->raw;
    const float *driven = c->driven;
    moments of_drive = at.noted->drive;
    float sum = 0, along = 0;
    SIMD_SUM(sum, along) EACH_CELL {
        sum += d_drive[i] * driven[i];
        along += d_drive[i] * driven[i] * normalised(load(is_bf16, raw, at.offset + i), of_drive);
    }
    norm_slopes norm = slopes_of(c, of_drive, c->factors->strength, sum, along);
    SIMD EACH_CELL {
        float d_own = through_norm(norm, d_drive[i] * driven[i], load(is_bf16, raw, at.offset + i));
        store(is_bf16, d_raw, at.offset + i, d_own);
    }
    d->factors[at.b].strength += along;
}

INLINE void row_backward(int is_bf16, const circuit *c, const circuit_gradients *d, place at, gains gain) {
    int64_t n = c->n;
    WITH_VIEW(at.view, through_view, is_bf16, c, d, at, gain);

    float *d_current = d->currents + at.b * n, *d_drive = d->drives + at.b * n;
    int has_other_uses = c->sweeps > 1 || at.step == c->length - 1;
    if (has_other_uses) {
        SIMD EACH_CELL d_drive[i] += d_current[i];
    }
    if (!at.is_first_sweep) return;
    through_drive(is_bf16, c, d, at, has_other_uses ? d_drive : d_current);
    if (has_other_uses) memset(d_drive, 0, n * sizeof(float));
}

/* For activity that no sweep has taken: gains of 1, whose gradients are dropped. */
static gains no_gains(float *room, int64_t n) {
    SIMD EACH_CELL room[i] = 1;
    return (gains){.values = room, .d = memset(room + n, 0, n * sizeof(float))};
}

static void rows_backward(const circuit *c, const circuit_gradients *d, int64_t step, int64_t thread, int64_t threads) {
    int was_swept = c->gain && step < c->length * c->sweeps - 1;
    EACH_ROW_OF_THREAD {
        gains gain = {.values = c->gain, .d = d->gains + band * c->n};
        if (!was_swept) gain = no_gains(c->room + thread * SCRATCH_ROWS * c->n, c->n);
        WITH_PRECISION(c->is_bf16, row_backward, c, d, place_of(c, b, step), gain);
    }
}

static void through_first_gains(const circuit *c, const circuit_gradients *d, int64_t thread, int64_t threads) {
    int64_t n = c->n;
    EACH_ROW_OF_THREAD {
        float *d_activity = d->activities + b * n, *d_gain = d->gains + band * n;
        const float *activity = c->first_activities + b * n, *gain = c->gain;
        SIMD EACH_CELL {
            d_gain[i] += d_activity[i] * activity[i];
            d_activity[i] *= gain[i];
        }
    }
}

void circuit_backward(const circuit *c, const circuit_gradients *d, int64_t begin, int64_t end, int64_t threads) {
    for (int64_t step = end * c->sweeps - 1; step >= begin * c->sweeps; step--) {
        ON_EACH_THREAD(rows_backward(c, d, step, thread, threads));
        int64_t earlier = greatest(step - 1, 0);
        upcoming next[] = {
            levels_of(c, earlier),
            part_of(c, c->raw, earlier),
            part_of(c, d->views, earlier),
            part_of(c, d->raw, earlier),
            {NULL},
        };
        sweep(c, &c->back, next, d->activities, d->currents, NULL, threads);
    }
    if (!c->gain || begin > 0) return;
    ON_EACH_THREAD(through_first_gains(c, d, thread, threads));
}
