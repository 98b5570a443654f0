/* SiLU of a depthwise convolution. x is [batch, length + taps - 1, width]; weights [taps + 1, width] end in
 * the bias. */
#include "scalar.h"

INLINE void convolve(float *sum, const float *x, const float *weights, int64_t taps, int64_t width) {
    memcpy(sum, weights + taps * width, sizeof(float) * width);
    for (int64_t lag = 0; lag < taps * width; lag += width) {
        SIMD for (int64_t j = 0; j < width; j++) sum[j] += weights[lag + j] * x[lag + j];
    }
}

void conv_forward(float *y, const float *x, const float *weights, int64_t batch, int64_t length, int64_t taps,
                  int64_t width, int64_t threads) {
    PARALLEL_ROWS for (int64_t row = 0; row < batch * length; row++) {
        float *own = y + row * width;
        convolve(own, x + (row + row / length * (taps - 1)) * width, weights, taps, width);
        SIMD for (int64_t j = 0; j < width; j++) own[j] = activate(SILU, own[j]).value;
    }
}

/* Both gradients come zeroed, and d_weights has one entry for each sequence. */
void conv_backward(float *d_x, float *d_weights, const float *d_y, const float *x, const float *weights, int64_t batch,
                   int64_t length, int64_t taps, int64_t width, int64_t threads) {
    PARALLEL for (int64_t sequence = 0; sequence < batch; sequence++) {
        float *d = scratch(width), *d_own = d_weights + sequence * (taps + 1) * width;
        for (int64_t row = sequence * length; row < (sequence + 1) * length; row++) {
            int64_t first = (row + sequence * (taps - 1)) * width;
            convolve(d, x + first, weights, taps, width);
            SIMD for (int64_t j = 0; j < width; j++)
                d_own[taps * width + j] += d[j] = d_y[row * width + j] * activate(SILU, d[j]).slope;
            for (int64_t lag = 0; lag < taps * width; lag += width) {
                SIMD for (int64_t j = 0; j < width; j++)
                    d_x[first + lag + j] += d[j] * weights[lag + j], d_own[lag + j] += d[j] * x[first + lag + j];
            }
        }
        free(d);
    }
}
