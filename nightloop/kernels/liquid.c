/* What each slot of the liquid layer does alone: its leaky memories, and its gate's MLP. A task is one slot. */
#include "product.h"

/* The memories read u [slots, rows, width], where row r belongs to sequence r % batch. A slot's channels are its time
 * scales, each with `pitch` of them, which is the width in whole vectors. */
typedef struct {
    int64_t slots, rows, batch, width, pitch, channels;
} memory_shape;

/* A slot's `traits` are these rows, each with a number for every channel. */
enum { BIAS, KEEP, TAKE, BLEND, TRAITS };

/* drive [rows, channels] = sigmoid(u weight + bias) */
static void drive_rows(float *drive, const float *u, const float *weight, const float *traits, int64_t rows,
                       const memory_shape *s) {
    int64_t channels = s->channels;
    copy_rows(drive, channels, traits + BIAS * channels, 0, rows, channels);
    product(drive, channels, (strided){u, s->width, 1}, weight, channels, rows, channels, s->width, 1);
    SIMD for (int64_t i = 0; i < rows * channels; i++) drive[i] = sigmoid(drive[i]);
}

/* `after` may be `before`. */
INLINE void leak(float *after, const float *before, const float *drive, const float *traits, int64_t channels) {
    const float *keep = traits + KEEP * channels, *take = traits + TAKE * channels;
    for (int64_t j = 0; j < channels; j += LANES)
        *(vector *)(after + j) = *(const vector *)(keep + j) * *(const vector *)(before + j) +
                                 *(const vector *)(take + j) * *(const vector *)(drive + j);
}

/* z is [slots, batch, channels]. It comes as the first state, and leaves as the last. The weights are
 * [slots, width, channels]. */
void memories_forward(float *blended, float *z, const float *u, const float *weights, const float *traits,
                      const memory_shape *s, int64_t threads) {
    int64_t width = s->width, pitch = s->pitch, channels = s->channels;
    PARALLEL for (int64_t slot = 0; slot < s->slots; slot++) {
        const float *own_traits = traits + slot * TRAITS * channels, *blend = own_traits + BLEND * channels;
        float *drive = scratch(BAND * (channels + pitch)), *sums = drive + BAND * channels;
        for (int64_t first = 0; first < s->rows; first += BAND) {
            int64_t rows = least(BAND, s->rows - first), at = (slot * s->rows + first) * width;
            drive_rows(drive, u + at, weights + slot * width * channels, own_traits, rows, s);
            for (int64_t row = 0; row < rows; row++) {
                float *state = z + (slot * s->batch + (first + row) % s->batch) * channels;
                leak(state, state, drive + row * channels, own_traits, channels);
                for (int64_t c = 0; c < width; c += LANES) {
                    vector sum = {0};
                    for (int64_t j = c; j < channels; j += pitch)
                        sum += *(const vector *)(blend + j) * *(const vector *)(state + j);
                    *(vector *)(sums + row * pitch + c) = sum;
                }
            }
            copy_rows(blended + at, width, sums, pitch, rows, width);
        }
        free(drive);
    }
}

/* It runs the memories again, from their `first` state. d_z comes as the gradient of the last state, and leaves as the
 * first's. d_traits comes zeroed, and `turned` has the weights as [slots, channels, pitch]. */
void memories_backward(float *d_u, float *d_z, float *d_weights, float *d_traits, const float *d_blended,
                       const float *turned, const float *first, const float *u, const float *weights,
                       const float *traits, const memory_shape *s, int64_t threads) {
    int64_t rows = s->rows, batch = s->batch, width = s->width, pitch = s->pitch, channels = s->channels;
    PARALLEL for (int64_t slot = 0; slot < s->slots; slot++) {
        const float *own = traits + slot * TRAITS * channels;
        float *d_own = d_traits + slot * TRAITS * channels;
        float *drive = scratch((2 * rows + batch) * channels + rows * pitch), *z = drive + rows * channels;
        float *padded = z + (batch + rows) * channels; /* the gradient of the blend, and later that of u */
        int64_t at = slot * rows * width, own_weights = slot * width * channels;
        drive_rows(drive, u + at, weights + own_weights, own, rows, s);
        memcpy(z, first + slot * batch * channels, sizeof(float) * batch * channels);
        for (int64_t row = 0; row < rows; row++)
            leak(z + (row + batch) * channels, z + row * channels, drive + row * channels, own, channels);

        copy_rows(padded, pitch, d_blended + at, width, rows, width);
        for (int64_t row = rows; row--;) { /* each drive gives way to the gradient before its sigmoid */
            float *d_state = d_z + (slot * batch + row % batch) * channels;
            for (int64_t c = 0; c < width; c += LANES)
                for (int64_t j = c; j < channels; j += pitch) {
#define ROW(array, row) (*(vector *)((array) + (row) * channels + j))
                    vector d_sum = *(vector *)(padded + row * pitch + c), driven = ROW(drive, row);
                    vector d = ROW(d_state, 0) + ROW(own, BLEND) * d_sum;
                    ROW(d_own, BLEND) += d_sum * ROW(z, row + batch);
                    ROW(d_own, KEEP) += d * ROW(z, row);
                    ROW(d_own, TAKE) += d * driven;
                    ROW(drive, row) = d * ROW(own, TAKE) * driven * (1 - driven);
                    ROW(d_own, BIAS) += ROW(drive, row);
                    ROW(d_state, 0) = d * ROW(own, KEEP);
#undef ROW
                }
        }
        strided inputs = {u + at, 1, width}, d_drive = {drive, channels, 1};
        product(d_weights + own_weights, channels, inputs, drive, channels, width, channels, rows, 0);
        product(padded, pitch, d_drive, turned + slot * channels * pitch, pitch, rows, pitch, channels, 0);
        copy_rows(d_u + at, width, padded, pitch, rows, width);
        free(drive);
    }
}

/* The MLPs read x [slots, rows, width]. Their weights are [slots, width + 2, hidden], where `hidden` is whole vectors.
 * The last two rows are the bias and the map to the logit. */
static void hidden_rows(float *sums, const float *x, const float *weights, int64_t rows, int64_t width,
                        int64_t hidden) {
    copy_rows(sums, hidden, weights + width * hidden, 0, rows, hidden);
    product(sums, hidden, (strided){x, width, 1}, weights, hidden, rows, hidden, width, 1);
}

INLINE vector relu(vector x) { return either(x < 0, (vector){0}, x); }

void slot_logits_forward(float *logits, const float *x, const float *weights, int64_t slots, int64_t rows,
                         int64_t width, int64_t hidden, int64_t threads) {
    int64_t wide = hidden / LANES;
    PARALLEL for (int64_t slot = 0; slot < slots; slot++) {
        const float *own = weights + slot * (width + 2) * hidden;
        const vector *out = (const vector *)(own + (width + 1) * hidden);
        vector *sums = (vector *)scratch(BAND * hidden), by_row[BAND];
        for (int64_t first = slot * rows; first < (slot + 1) * rows; first += BAND) {
            int64_t count = least(BAND, (slot + 1) * rows - first);
            hidden_rows((float *)sums, x + first * width, own, count, width, hidden);
            for (int64_t row = 0; row < count; row++) {
                vector logit = {0};
                for (int64_t j = 0; j < wide; j++) logit += out[j] * relu(sums[row * wide + j]);
                by_row[row] = logit;
            }
            sum_each(logits + first, by_row, count);
        }
        free(sums);
    }
}

/* d_weights comes zeroed. `turned` has the first layer as [slots, hidden, pitch], with the width in whole vectors. */
void slot_logits_backward(float *d_x, float *d_weights, const float *d_logits, const float *turned, const float *x,
                          const float *weights, int64_t slots, int64_t rows, int64_t width, int64_t hidden,
                          int64_t pitch, int64_t threads) {
    int64_t wide = hidden / LANES, columns = in_whole_vectors(width);
    PARALLEL for (int64_t slot = 0; slot < slots; slot++) {
        const float *own = weights + slot * (width + 2) * hidden;
        const vector *out = (const vector *)(own + (width + 1) * hidden);
        float *d_own = d_weights + slot * (width + 2) * hidden;
        vector *d_bias = (vector *)(d_own + width * hidden), *d_out = d_bias + wide;
        float *sums = scratch(BAND * (hidden + pitch)), *padded = sums + BAND * hidden;
        for (int64_t first = slot * rows; first < (slot + 1) * rows; first += BAND) {
            int64_t count = least(BAND, (slot + 1) * rows - first);
            hidden_rows(sums, x + first * width, own, count, width, hidden);
            for (int64_t row = 0; row < count; row++)
                for (int64_t j = 0; j < wide; j++) { /* each sum gives way to its gradient */
                    vector *sum = (vector *)sums + row * wide + j;
                    d_out[j] += d_logits[first + row] * relu(*sum);
                    *sum = either(*sum > 0, d_logits[first + row] * out[j], (vector){0});
                    d_bias[j] += *sum;
                }
            strided inputs = {x + first * width, 1, width}, d_sums = {sums, hidden, 1};
            product(d_own, hidden, inputs, sums, hidden, width, hidden, count, 1);
            product(padded, pitch, d_sums, turned + slot * hidden * pitch, pitch, count, columns, hidden, 0);
            copy_rows(d_x + first * width, width, padded, pitch, count, width);
        }
        free(sums);
    }
}
