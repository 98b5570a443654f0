/* Learned mixes of two tensors. A weight's gradient is left as one partial sum for each band of rows. */
#include "rows.h"

void weighted_sum_forward(float *sum, const float *x, const float *y, float x_weight, float y_weight, int64_t rows,
                          int64_t width, int64_t threads) {
    PARALLEL_ROWS for (int64_t band = 0; band < rows; band += BAND) {
        int64_t end = least(band + BAND, rows) * width;
        SIMD for (int64_t i = band * width; i < end; i++) sum[i] = x_weight * x[i] + y_weight * y[i];
    }
}

/* For one term of that sum. */
void weighted_sum_backward(float *d_x, float *d_weights, const float *d_sum, const float *x, float weight, int64_t rows,
                           int64_t width, int64_t threads) {
    PARALLEL_ROWS for (int64_t band = 0; band < rows; band += BAND) {
        int64_t end = least(band + BAND, rows) * width;
        d_weights[band / BAND] = dot_product(x + band * width, d_sum + band * width, end - band * width);
        SIMD for (int64_t i = band * width; i < end; i++) d_x[i] = weight * d_sum[i];
    }
}

/* The row before `row`, where `earlier` has the one before each sequence. */
INLINE const float *previous_row(const float *x, const float *earlier, int64_t row, int64_t length, int64_t width) {
    return row % length ? x + (row - 1) * width : earlier + row / length * width;
}

void smear_forward(float *y, const float *x, const float *earlier, const float *shares, int64_t rows, int64_t length,
                   int64_t width, int64_t threads) {
    PARALLEL_ROWS for (int64_t row = 0; row < rows; row++) {
        const float *own = x + row * width, *previous = previous_row(x, earlier, row, length, width);
        SIMD for (int64_t j = 0; j < width; j++) y[row * width + j] = own[j] + shares[j] * (previous[j] - own[j]);
    }
}

/* d_shares must come zeroed. */
void smear_backward(float *d_x, float *d_shares, const float *d_y, const float *x, const float *earlier,
                    const float *shares, int64_t rows, int64_t length, int64_t width, int64_t threads) {
    PARALLEL_ROWS for (int64_t band = 0; band < rows; band += BAND)
        for (int64_t row = band; row < least(band + BAND, rows); row++) {
            const float *own = x + row * width, *previous = previous_row(x, earlier, row, length, width);
            int is_last = (row + 1) % length == 0;
            const float *d = d_y + row * width, *d_next = is_last ? d : d + width, passed_on = is_last ? 0 : 1;
            float *d_share = d_shares + band / BAND * width;
            SIMD for (int64_t j = 0; j < width; j++) {
                d_x[row * width + j] = d[j] + shares[j] * (passed_on * d_next[j] - d[j]);
                d_share[j] += d[j] * (previous[j] - own[j]);
            }
        }
}

/* Each row has `heads` heads of `width` values, and each head a gate that reads the row's `channels` inputs. */
typedef struct {
    int64_t heads, width, channels;
} gated_row;

INLINE void add_gated_row(int is_bf16, void *y, float *gates, const void *values, const float *added,
                          const float *inputs, const float *weight, int64_t row, gated_row size) {
    for (int64_t h = 0; h < size.heads; h++) {
        int64_t head = row * size.heads + h;
        float opening = dot_product(inputs + row * size.channels, weight + h * size.channels, size.channels);
        float gate = gates[head] = 2 * sigmoid(opening);
        SIMD for (int64_t i = head * size.width; i < (head + 1) * size.width; i++)
            store(is_bf16, y, i, load(is_bf16, values, i) + gate * added[i]);
    }
}

void add_gated_forward(void *y, float *gates, const void *values, const float *added, const float *inputs,
                       const float *weight, int64_t is_bf16, int64_t rows, int64_t heads, int64_t width,
                       int64_t channels, int64_t threads) {
    gated_row size = {heads, width, channels};
    PARALLEL_ROWS for (int64_t row = 0; row < rows; row++)
        WITH_PRECISION(is_bf16, add_gated_row, y, gates, values, added, inputs, weight, row, size);
}

/* d_inputs and d_weights must come zeroed. */
void add_gated_backward(float *d_added, float *d_inputs, float *d_weights, const void *d_y, const float *gates,
                        const float *added, const float *inputs, const float *weight, int64_t is_bf16, int64_t rows,
                        int64_t heads, int64_t width, int64_t channels, int64_t threads) {
    PARALLEL_ROWS for (int64_t band = 0; band < rows; band += BAND)
        for (int64_t row = band; row < least(band + BAND, rows); row++) {
            load_span(is_bf16, d_added + row * heads * width, d_y, row * heads * width, heads * width);
            for (int64_t h = 0; h < heads; h++) {
                int64_t head = row * heads + h;
                float *d = d_added + head * width, *d_weight = d_weights + (band / BAND * heads + h) * channels;
                float gate = gates[head];
                float d_opening = dot_product(d, added + head * width, width) * gate * (1 - gate / 2);
                SIMD for (int64_t j = 0; j < width; j++) d[j] *= gate;
                SIMD for (int64_t j = 0; j < channels; j++) {
                    d_inputs[row * channels + j] += d_opening * weight[h * channels + j];
                    d_weight[j] += d_opening * inputs[row * channels + j];
                }
            }
        }
}
