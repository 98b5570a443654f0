/* Learned mixes of two tensors. A weight's gradient is left as one partial sum for each band of rows. */
#include "scalar.h"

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
        float d_weight = 0;
        SIMD_SUM(d_weight) for (int64_t i = band * width; i < end; i++) {
            d_x[i] = weight * d_sum[i];
            d_weight += x[i] * d_sum[i];
        }
        d_weights[band / BAND] = d_weight;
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
