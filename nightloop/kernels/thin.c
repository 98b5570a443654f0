/* The weight's gradient of a linear map between a few channels and thousands, from rows of bf16.
 *
 * Torch first copies a whole operand into another order. This pairs only strips that stay in the cache.
 */
#include "packed.h"

#ifdef HAS_PAIRS
enum { WIDEST_THIN_SIDE = 128, BAND_PAIRS = 64, STRIP_ROOM = BAND_PAIRS * STRIP, COLUMNS_AHEAD = 2 * STRIP };

int64_t thin_is_quicker(void) { return pairs_are_quicker(); }

/* Some rows of a matrix of bf16. */
typedef struct {
    const uint16_t *at;
    int64_t rows, columns;
} band;

/* The strip that begins at a column, with each even row paired with the next. */
INLINE void pair_strip(float *strip, band from, int64_t column) {
    typedef int16_t halves __attribute__((vector_size(4 * LANES)));
    const halves zipped = {ZIP(0), ZIP(LANES / 2)}, order = zipped + (zipped & LANES); /* the lower row is from 32 on */
    __mmask32 inside = (1ull << least(STRIP, from.columns - column)) - 1;
    for (int64_t i = 0; i < from.rows; i += 2, strip += STRIP) {
        const uint16_t *row = from.at + i * from.columns + column;
        __builtin_prefetch(row + COLUMNS_AHEAD);
        __builtin_prefetch(row + from.columns + COLUMNS_AHEAD);
        __m512i upper = _mm512_maskz_loadu_epi16(inside, row);
        __m512i lower = _mm512_maskz_loadu_epi16(i + 1 < from.rows ? inside : 0, row + from.columns);
        _mm512_storeu_si512(strip, _mm512_permutex2var_epi16(upper, (__m512i)order, lower));
        _mm512_storeu_si512(strip + LANES, _mm512_permutex2var_epi16(upper, (__m512i)(order + LANES), lower));
    }
}

/* The block of d_weight [outputs, inputs] at (output, input), from a strip of d_y and one of x. */
static void sum_block(float *d_weight, int64_t outputs, int64_t inputs, int64_t output, int64_t input,
                      const float *d_y, const float *x, int64_t pairs, int add) {
    for (int64_t i = 0; i < least(STRIP, outputs - output); i += PACKED_ROWS) {
        rows_at sums = {d_weight + (output + i) * inputs + input, inputs};
        int64_t count = least(PACKED_ROWS, outputs - output - i);
        times_strips(1, sums, (strided){d_y + i, 1, STRIP}, x, 0, count, least(STRIP, inputs - input), pairs, add);
    }
}

/* d_weight [outputs, inputs] = the transpose of d_y [rows, outputs], times x [rows, inputs]. */
void thin_gradient(float *d_weight, const uint16_t *d_y, const uint16_t *x, int64_t rows, int64_t outputs,
                   int64_t inputs, int64_t threads) {
    int widens = outputs > inputs;
    PARALLEL for (int64_t thread = 0; thread < threads; thread++) {
        _Alignas(64) float thin_strips[WIDEST_THIN_SIDE / STRIP][STRIP_ROOM], wide_strip[STRIP_ROOM];
        int64_t strips = blocks_of(STRIP, greatest(outputs, inputs));
        int64_t begin = thread * strips / threads * STRIP, end = (thread + 1) * strips / threads * STRIP;
        for (int64_t first = 0; first < rows; first += 2 * BAND_PAIRS) {
            int64_t count = least(2 * BAND_PAIRS, rows - first), pairs = blocks_of(2, count);
            band of_d_y = {d_y + first * outputs, count, outputs}, of_x = {x + first * inputs, count, inputs};
            band thin = widens ? of_x : of_d_y, wide = widens ? of_d_y : of_x;
            for (int64_t i = 0; i < thin.columns; i += STRIP) pair_strip(thin_strips[i / STRIP], thin, i);
            for (int64_t j = begin; j < end; j += STRIP) {
                pair_strip(wide_strip, wide, j);
                for (int64_t i = 0; i < thin.columns; i += STRIP) {
                    const float *thin_strip = thin_strips[i / STRIP];
                    if (widens) sum_block(d_weight, outputs, inputs, j, i, wide_strip, thin_strip, pairs, first > 0);
                    else sum_block(d_weight, outputs, inputs, i, j, thin_strip, wide_strip, pairs, first > 0);
                }
            }
        }
    }
}
#else
int64_t thin_is_quicker(void) { return 0; }
#endif
