/* A hybrid's chunks through all its sublayers, in turns with its brain, and back. hybrid.py fills the structs.
 *
 * Each thread takes some rows of the batch. It takes them all through a sublayer while that one's weights are cached.
 */
#include "circuit.h"
#include "hybrid_sublayers.h"
#include "threads.h"

typedef struct {
    int64_t batch, length, width, chunk, sublayer_count, room;
    const sublayer *sublayers;
    const circuit *brain; /* whose drives and views are fp32 */
    packed down, up, read, back;
    float *stream;           /* [batch, length, width] */
    float *pooled, *offsets; /* [chunks, batch, width]: zeros, and the first chunk's offsets */
    float *narrow, *latents; /* [drives, batch, rank]: the first comes as its bias */
    float *rooms;            /* one for each row */
} hybrid;

typedef struct {
    const circuit_gradients *brain;
    float *stream, *latents, *raw; /* these come as the gradients of the outputs */
    float *pooled, *offsets;       /* zeros */
    float *narrow;
} hybrid_gradients;

/* The rows [first, first + count) of the batch. */
typedef struct {
    int64_t first, count;
} share;

static share share_of(const hybrid *h, int64_t thread, int64_t threads) {
    int64_t first = thread * h->batch / threads;
    return (share){first, (thread + 1) * h->batch / threads - first};
}

#define EACH_ROW_OF(rows) for (int64_t b = rows.first; b < rows.first + rows.count; b++)

static span span_of(const hybrid *h, int64_t b, int64_t chunk) {
    int64_t first = chunk * h->chunk;
    return (span){b, first, least(h->chunk, h->length - first), b * h->length + first};
}

/* Some rows of one chunk, in an array [chunks, batch, width]. */
static rows_at of_chunk(const hybrid *h, float *array, int64_t width, int64_t chunk, share rows) {
    return (rows_at){array + (chunk * h->batch + rows.first) * width, width};
}

/* Some rows of one drive, in an array [batch, drives, neurons]. */
static rows_at of_drive(const hybrid *h, float *array, int64_t drive, share rows) {
    int64_t down = h->brain->length * h->brain->n;
    return (rows_at){array + rows.first * down + drive * h->brain->n, down};
}

static float mean_of(const float *x, int64_t n) { return sum_of(x, n) / n; }

/* LayerNorm without its weights, into `unit`. Returns the factor. */
static float standardise(float *restrict unit, const float *restrict x, int64_t n) {
    float mean = mean_of(x, n);
    SIMD EACH_CELL unit[i] = x[i] - mean;
    return to_unit_rms(unit, n);
}

/* Changes the chunk's part of the stream, and pools its standardised tokens. */
static void chunk_forward(const hybrid *h, int64_t chunk, share rows) {
    int64_t d = h->width;
    float *room = h->rooms + rows.first * h->room;
    for (const sublayer *s = h->sublayers; s < h->sublayers + h->sublayer_count; s++)
        EACH_ROW_OF(rows) {
            span at = span_of(h, b, chunk);
            sublayer_forward(h->stream + at.row * d, h->offsets + (chunk * h->batch + b) * d, s, at, room);
        }
    EACH_ROW_OF(rows) {
        span at = span_of(h, b, chunk);
        for (int64_t row = at.row; row < at.row + at.count; row++) {
            standardise(room, h->stream + row * d, d);
            add_to(h->pooled + (chunk * h->batch + b) * d, room, 1.0f / h->chunk, d);
        }
    }
}

static void chunk_backward(const hybrid *h, const hybrid_gradients *grads, int64_t chunk, share rows) {
    int64_t d = h->width;
    float *room = h->rooms + rows.first * h->room, *d_own = room + d;
    EACH_ROW_OF(rows) {
        span at = span_of(h, b, chunk);
        const float *d_pooled = grads->pooled + (chunk * h->batch + b) * d;
        float shift = mean_of(d_pooled, d);
        for (int64_t row = at.row; row < at.row + at.count; row++) {
            float scale = standardise(room, h->stream + row * d, d);
            SIMD for (int64_t i = 0; i < d; i++) d_own[i] = d_pooled[i] - shift;
            through_unit_rms(d_own, room, scale, d);
            add_to(grads->stream + row * d, d_own, 1.0f / h->chunk, d);
        }
    }
    for (int64_t index = h->sublayer_count - 1; index >= 0; index--)
        EACH_ROW_OF(rows) {
            span at = span_of(h, b, chunk);
            float *d_offset = grads->offsets + (chunk * h->batch + b) * d;
            sublayer_backward(grads->stream + at.row * d, d_offset, h->sublayers + index, at, room);
        }
}

/* From what a chunk has pooled, to the brain's drive. */
static void drive_brain(const hybrid *h, int64_t drive, share rows) {
    int64_t rank = h->down.rows;
    rows_at narrow = of_chunk(h, h->narrow, rank, drive, rows);
    times_turned(narrow, of_chunk(h, h->pooled, h->width, drive, rows), rows.count, &h->down, rank, 1);
    times_turned(of_drive(h, h->brain->raw, drive, rows), narrow, rows.count, &h->up, h->brain->n, 0);
}

static void through_drive(const hybrid *h, const hybrid_gradients *grads, int64_t drive, share rows) {
    int64_t rank = h->down.rows, n = h->brain->n;
    EACH_ROW_OF(rows) {
        int64_t offset = (b * h->brain->length + drive) * n;
        add_to((float *)grads->brain->raw + offset, grads->raw + offset, 1, n);
    }
    rows_at d_narrow = of_chunk(h, grads->narrow, rank, drive, rows);
    times(d_narrow, of_drive(h, grads->brain->raw, drive, rows), rows.count, &h->up, n, 0);
    times(of_chunk(h, grads->pooled, h->width, drive, rows), d_narrow, rows.count, &h->down, rank, 0);
}

/* From the brain's view after a drive, to the next chunk's offsets. */
static void read_brain(const hybrid *h, int64_t drive, share rows) {
    int64_t rank = h->read.rows;
    rows_at latents = of_chunk(h, h->latents, rank, drive, rows);
    times_turned(latents, of_drive(h, h->brain->views, drive, rows), rows.count, &h->read, rank, 0);
    times_turned(of_chunk(h, h->offsets, h->width, drive + 1, rows), latents, rows.count, &h->back, h->width, 0);
}

static void through_reading(const hybrid *h, const hybrid_gradients *grads, int64_t drive, share rows) {
    int64_t rank = h->read.rows;
    rows_at d_latents = of_chunk(h, grads->latents, rank, drive, rows);
    times(d_latents, of_chunk(h, grads->offsets, h->width, drive + 1, rows), rows.count, &h->back, h->width, 1);
    times(of_drive(h, grads->brain->views, drive, rows), d_latents, rows.count, &h->read, rank, 0);
}

static void pack_weights(const hybrid *h, void (*lay_out)(const packed *, int64_t, int64_t), int64_t threads) {
    const packed *interface[] = {&h->down, &h->up, &h->read, &h->back};
    PARALLEL for (int64_t i = 0; i < 4; i++) lay_out(interface[i], 0, interface[i]->rows);
    PARALLEL_ROWS for (int64_t i = 0; i < h->sublayer_count; i++) {
        const sublayer *s = h->sublayers + i;
        lay_out(&s->into, 0, s->into.rows);
        lay_out(&s->out, 0, s->out.rows);
    }
}

/* All that lies between two of the brain's responses. Each chunk but the last drives it. */
static void turn_forward(const hybrid *h, int64_t chunk, share rows) {
    if (chunk > 0) read_brain(h, chunk - 1, rows);
    chunk_forward(h, chunk, rows);
    if (chunk < h->brain->length) drive_brain(h, chunk, rows);
}

static void turn_backward(const hybrid *h, const hybrid_gradients *grads, int64_t chunk, share rows) {
    if (chunk < h->brain->length) through_drive(h, grads, chunk, rows);
    chunk_backward(h, grads, chunk, rows);
    if (chunk > 0) through_reading(h, grads, chunk - 1, rows);
}

void hybrid_forward(const hybrid *h, int64_t threads) {
    pack_weights(h, pack_turned, threads);
    for (int64_t chunk = 0; chunk <= h->brain->length; chunk++) {
        if (chunk > 0) circuit_forward(h->brain, chunk - 1, chunk, threads);
        ON_EACH_THREAD(turn_forward(h, chunk, share_of(h, thread, threads)));
    }
}

void hybrid_backward(const hybrid *h, const hybrid_gradients *grads, int64_t threads) {
    pack_weights(h, pack, threads);
    for (int64_t chunk = h->brain->length; chunk >= 0; chunk--) {
        ON_EACH_THREAD(turn_backward(h, grads, chunk, share_of(h, thread, threads)));
        if (chunk > 0) circuit_backward(h->brain, grads->brain, chunk - 1, chunk, threads);
    }
}
