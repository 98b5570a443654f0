/* Narrow linear maps: from recall's evidence into the stream, and from a normed stream to trust or to mHC's logits.
 *
 * Around so small a product, torch's casts, norm and sums take longer than the product. `width` is whole vectors.
 */
#include "product.h"
#include "rows.h"

/* A weight's gradient is summed over this many rows at a time, and then over those blocks in their order. */
enum { BLOCK = 2 * BAND };

/* Adds every block's `count` partial sums to the first block's. */
static void sum_blocks(float *parts, int64_t rows, int64_t count) {
    for (int64_t block = 1; block < blocks_of(BLOCK, rows); block++) {
        SIMD for (int64_t i = 0; i < count; i++) parts[i] += parts[block * count + i];
    }
}

/* y = x + features [rows, narrow] times the transpose of weight [width, narrow]. */
void add_projected_forward(float *y, const float *x, const float *features, const float *weight, int64_t rows,
                           int64_t width, int64_t narrow, int64_t threads) {
    float *turned = scratch(narrow * width);
    copy_turned(turned, width, weight, narrow, width, narrow);
    PARALLEL_ROWS for (int64_t first = 0; first < rows; first += BAND) {
        int64_t count = least(BAND, rows - first);
        strided own = {features + first * narrow, narrow, 1};
        copy_rows(y + first * width, width, x + first * width, width, count, width);
        product(y + first * width, width, own, turned, width, count, width, narrow, 1);
    }
    free(turned);
}

void add_projected_backward(float *d_weight, const float *d_y, const float *features, int64_t rows, int64_t width,
                            int64_t narrow, int64_t threads) {
    float *parts = scratch(blocks_of(BLOCK, rows) * narrow * width);
    PARALLEL_ROWS for (int64_t first = 0; first < rows; first += BLOCK) {
        float *part = parts + first / BLOCK * narrow * width;
        strided turned = {features + first * narrow, 1, narrow};
        product(part, width, turned, d_y + first * width, width, narrow, width, least(BLOCK, rows - first), 0);
    }
    sum_blocks(parts, rows, narrow * width);
    copy_turned(d_weight, narrow, parts, width, narrow, width);
    free(parts);
}

/* y = x [rows, width] times the transpose of weight [narrow, width], over x's root mean square, plus the bias. */
void project_normed_forward(float *y, float *inverses, const float *x, const float *weight, const float *bias,
                            float eps, int64_t rows, int64_t width, int64_t narrow, int64_t threads) {
    int64_t padded = in_whole_vectors(narrow);
    float *turned = scratch(width * padded);
    copy_turned(turned, padded, weight, width, narrow, width);
    PARALLEL_ROWS for (int64_t first = 0; first < rows; first += BAND) {
        int64_t count = least(BAND, rows - first);
        float products[BAND * padded];
        for (int64_t row = first; row < first + count; row++)
            inverses[row] = inverse_rms(x + row * width, width, eps);
        product(products, padded, (strided){x + first * width, width, 1}, turned, padded, count, padded, width, 0);
        for (int64_t row = first; row < first + count; row++) {
            const float *own = products + (row - first) * padded, inverse = inverses[row];
            SIMD for (int64_t j = 0; j < narrow; j++) y[row * narrow + j] = inverse * own[j] + bias[j];
        }
    }
    free(turned);
}

void project_normed_backward(float *d_x, float *d_weight, float *d_bias, const float *d_y, const float *x,
                             const float *weight, const float *inverses, int64_t rows, int64_t width, int64_t narrow,
                             int64_t threads) {
    int64_t in_a_part = narrow * width + in_whole_vectors(narrow);
    float *parts = scratch(blocks_of(BLOCK, rows) * in_a_part);
    PARALLEL_ROWS for (int64_t first = 0; first < rows; first += BLOCK) {
        int64_t count = least(BLOCK, rows - first);
        float d_products[BLOCK * narrow];
        float *d_weight_part = parts + first / BLOCK * in_a_part, *d_bias_part = d_weight_part + narrow * width;
        for (int64_t row = first; row < first + count; row++) {
            const float *d = d_y + row * narrow, inverse = inverses[row];
            SIMD for (int64_t j = 0; j < narrow; j++) {
                d_products[(row - first) * narrow + j] = inverse * d[j];
                d_bias_part[j] += d[j];
            }
        }
        strided upright = {d_products, narrow, 1}, turned = {d_products, 1, narrow};
        product(d_weight_part, width, turned, x + first * width, width, narrow, width, count, 0);
        product(d_x + first * width, width, upright, weight, width, count, width, narrow, 0);
        for (int64_t row = first; row < first + count; row++) { /* the norm takes out what lies along x */
            float *d = d_x + row * width;
            float along = dot_product(d, x + row * width, width) * inverses[row] * inverses[row] / width;
            SIMD for (int64_t j = 0; j < width; j++) d[j] -= along * x[row * width + j];
        }
    }
    sum_blocks(parts, rows, in_a_part);
    memcpy(d_weight, parts, sizeof(float) * narrow * width);
    memcpy(d_bias, parts + narrow * width, sizeof(float) * narrow);
    free(parts);
}
