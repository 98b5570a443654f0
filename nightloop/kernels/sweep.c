/* y = (x * gain) B^T, for a fixed sparse B [n, n] and x [batch, n]. sparse.py has checked every index.
 *
 * The batch is taken in panels of up to 32 rows, turned so that one neuron's values are neighbours. The cost is then
 * in fetching a neuron for each edge, and there are three ways to keep that in the cache:
 *   rows    the whole panel fits, so each target gathers its sources into registers;
 *   spikes  x is 0 or 1, so a neuron is 32 bits and a gain, and a whole fly fits;
 *   tiles   a tile of targets fits, and the sources stream past it in order.
 * A batch of a few rows would leave a panel's vectors almost empty, so it has a method of its own:
 *   pairs   a neuron is two rows' values, and a vector holds the sums of several targets.
 * Each sum has one order, whatever the threads and the other rows of the batch.
 */
#include "sweep.h"
#include "threads.h"

enum { WIDE = 32, NARROW = 16, BLOCK = 64, TILE_BITS = 12, TILE = 1 << TILE_BITS };
enum { AHEAD = 48, SPIKES_AHEAD = 16, STREAM_AHEAD = 256, NEAR_SPIKERS = 8192 };

typedef struct {
    uint32_t fired; /* a bit for each row */
    float gain;
} spiker;

#if LANES < 16
static vector ones_at[1 << LANES] __attribute__((aligned(64)));

__attribute__((constructor)) static void spell_out_bits(void) {
    for (int bits = 0; bits < 1 << LANES; bits++)
        for (int lane = 0; lane < LANES; lane++) ones_at[bits][lane] = bits >> lane & 1;
}
#endif

/* Neurons [first, first + count) of x [rows, n], as panel [count, width]. */
INLINE void to_panel(float *restrict panel, const float *restrict x, const float *gain, int64_t n, int64_t first,
                     int64_t count, int64_t rows, int width) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        for (int row = 0; row < width; row += LANES) {
            vector square[LANES], scale = 1.0f + (vector){0};
            if (gain) scale = *(const vector *)(gain + first + i);
            for (int k = 0; k < LANES; k++) /* lanes past the last row repeat it, and are never read */
                square[k] = scale * *(const vector *)(x + least(row + k, rows - 1) * n + first + i);
            transpose(square);
            for (int k = 0; k < LANES; k++) *(vector *)(panel + (i + k) * width + row) = square[k];
        }
    for (; i < count; i++)
        for (int row = 0; row < width; row++)
            panel[i * width + row] = row < rows ? x[row * n + first + i] * (gain ? gain[first + i] : 1.0f) : 0.0f;
}

INLINE void from_panel(float *restrict y, const float *restrict panel, int64_t n, int64_t first, int64_t count,
                       int64_t rows, int width) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        for (int row = 0; row < rows; row += LANES) {
            vector square[LANES];
            for (int k = 0; k < LANES; k++) square[k] = *(const vector *)(panel + (i + k) * width + row);
            transpose(square);
            for (int k = 0; k < LANES; k++)
                if (row + k < rows) *(vector *)(y + (row + k) * n + first + i) = square[k];
        }
    for (; i < count; i++)
        for (int row = 0; row < rows; row++) y[row * n + first + i] = panel[i * width + row];
}

/* A hint, so the cell may lie outside the array. */
INLINE void fetch_cell(const upcoming *array, int64_t row, int64_t cell) {
    __builtin_prefetch((const char *)array->at + row * array->row_bytes + cell * array->cell_bytes);
}

/* Each of a block's targets fetches a part of its cells, in the panel that begins at `row`. */
INLINE void fetch_part_of_block(const upcoming *next, int64_t row, int64_t rows, int64_t first, int64_t target) {
    enum { PARTS = BLOCK / WIDE, PART = BLOCK / PARTS };
    int64_t own_row = row + least(target / PARTS, rows - 1), cell = first + target % PARTS * PART;
    for (; next->at; next++) {
        fetch_cell(next, own_row, cell);
        if (next->cell_bytes == sizeof(float)) fetch_cell(next, own_row, cell + PART / 2);
    }
}

static void fill_panel(float *panel, const float *x, const float *gain, int64_t n, int64_t rows, int width) {
#pragma omp for
    for (int64_t first = 0; first < n; first += BLOCK) {
        int64_t count = least(BLOCK, n - first);
        if (width == WIDE) to_panel(panel + first * WIDE, x, gain, n, first, count, rows, WIDE);
        else to_panel(panel + first * NARROW, x, gain, n, first, count, rows, NARROW);
    }
}

/* Even and odd edges have a sum each, so that one addition need not wait for the last. */
INLINE void gather_rows(const upcoming *next, float *y, const float *panel, const int32_t *starts,
                        const int32_t *sources, const float *weights, int64_t n, int64_t first, int64_t row,
                        int64_t rows, int width) {
    vector sums[BLOCK * WIDE / LANES];
    int64_t count = least(BLOCK, n - first), vectors = width / LANES;
    const vector *neurons = (const vector *)panel;
    for (int64_t i = 0; i < count; i++) {
        vector even[WIDE / LANES] = {0}, odd[WIDE / LANES] = {0};
        int64_t edge = starts[first + i], end = starts[first + i + 1];
        fetch_part_of_block(next, row, rows, first, i);
        for (; edge + 1 < end; edge += 2)
            for (int k = 0; k < vectors; k++) {
                even[k] += weights[edge] * neurons[sources[edge] * vectors + k];
                odd[k] += weights[edge + 1] * neurons[sources[edge + 1] * vectors + k];
            }
        for (int k = 0; k < vectors; k++) {
            if (edge < end) even[k] += weights[edge] * neurons[sources[edge] * vectors + k];
            sums[i * vectors + k] = even[k] + odd[k];
        }
    }
    from_panel(y + row * n, (float *)sums, n, first, count, rows, width);
}

static void sweep_rows(const upcoming *next, float *y, const float *x, const float *gain, const int32_t *starts,
                       const int32_t *sources, const float *weights, float *panel, int64_t n, int64_t batch,
                       int64_t threads) {
#pragma omp parallel num_threads(threads)
    for (int64_t row = 0; row < batch; row += WIDE) {
        int64_t rows = least(WIDE, batch - row);
        fill_panel(panel, x + row * n, gain, n, rows, rows > NARROW ? WIDE : NARROW);
#pragma omp for schedule(dynamic)
        for (int64_t first = 0; first < n; first += BLOCK)
            if (rows > NARROW) gather_rows(next, y, panel, starts, sources, weights, n, first, row, rows, WIDE);
            else gather_rows(next, y, panel, starts, sources, weights, n, first, row, rows, NARROW);
    }
}

INLINE void add_spikes(vector *sums, const spiker *source, float weight) {
#if LANES == 16
    const integers lane_bits = 1 << (integers){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    for (int k = 0; k < WIDE / LANES; k++) {
        __mmask16 fired = _mm512_test_epi32_mask(_mm512_set1_epi32(source->fired), (__m512i)(lane_bits << k * LANES));
        sums[k] = _mm512_mask3_fmadd_ps(_mm512_set1_ps(weight), _mm512_set1_ps(source->gain), sums[k], fired);
    }
#else
    for (int k = 0; k < WIDE / LANES; k++) {
        int bits = source->fired >> k * LANES & ((1 << LANES) - 1);
        sums[k] += weight * source->gain * ones_at[bits];
    }
#endif
}

/* With narrow vectors an edge takes so many instructions that the processor cannot look far ahead by itself. */
INLINE void fetch_pair(const spiker *neurons, const int32_t *pair, int64_t n) {
    if (LANES == 16 || n <= NEAR_SPIKERS) return;
    __builtin_prefetch(neurons + pair[0]);
    __builtin_prefetch(neurons + pair[1]);
}

static void sweep_spikes(const upcoming *next, float *y, const float *x, const float *gain, const int32_t *starts,
                         const int32_t *sources, const float *weights, spiker *neurons, int64_t n, int64_t batch,
                         int64_t threads) {
#pragma omp parallel num_threads(threads)
    for (int64_t row = 0; row < batch; row += WIDE) {
        int64_t rows = least(WIDE, batch - row), edges = starts[n];
#pragma omp for
        for (int64_t first = 0; first < n; first += 16 * BLOCK) {
            uint32_t fired[16 * BLOCK] = {0};
            int64_t count = least(16 * BLOCK, n - first);
            for (int bit = 0; bit < rows; bit++)
                for (int64_t i = 0; i < count; i++) fired[i] |= (uint32_t)(x[(row + bit) * n + first + i] != 0) << bit;
            for (int64_t i = 0; i < count; i++)
                neurons[first + i] = (spiker){fired[i], gain ? gain[first + i] : 1.0f};
        }
#pragma omp for schedule(dynamic)
        for (int64_t first = 0; first < n; first += BLOCK) {
            vector sums[BLOCK * WIDE / LANES];
            int64_t count = least(BLOCK, n - first);
            for (int64_t i = 0; i < count; i++) {
                vector even[WIDE / LANES] = {0}, odd[WIDE / LANES] = {0};
                int64_t edge = starts[first + i], end = starts[first + i + 1];
                if (n <= NEAR_SPIKERS) fetch_part_of_block(next, row, rows, first, i); /* more would not stay cached */
                for (; edge + 1 < end; edge += 2) {
                    __builtin_prefetch(sources + edge + STREAM_AHEAD);
                    __builtin_prefetch(weights + edge + STREAM_AHEAD);
                    fetch_pair(neurons, sources + least(edge + SPIKES_AHEAD, edges - 2), n);
                    add_spikes(even, neurons + sources[edge], weights[edge]);
                    add_spikes(odd, neurons + sources[edge + 1], weights[edge + 1]);
                }
                if (edge < end) add_spikes(even, neurons + sources[edge], weights[edge]);
                for (int k = 0; k < WIDE / LANES; k++) sums[i * WIDE / LANES + k] = even[k] + odd[k];
            }
            from_panel(y + row * n, (float *)sums, n, first, count, rows, WIDE);
        }
    }
}

/* An edge's code is its source, then TILE_BITS for its target's place in the tile. */
INLINE void scatter_tile(float *y, const float *panel, vector *sums, const int32_t *starts, const uint32_t *codes,
                         const float *weights, int64_t n, int64_t tile, int64_t rows, int width) {
    int64_t count = least(TILE, n - tile * TILE), vectors = width / LANES, end = starts[tile + 1];
    const vector *neurons = (const vector *)panel;
    memset(sums, 0, count * width * sizeof(float));
    for (int64_t edge = starts[tile]; edge < end; edge++) {
        const float *coming = panel + (int64_t)(codes[least(edge + AHEAD, end - 1)] >> TILE_BITS) * width;
        for (int line = 0; line < width; line += 16) __builtin_prefetch(coming + line);
        const vector *source = neurons + (codes[edge] >> TILE_BITS) * vectors;
        vector *target = sums + (codes[edge] & (TILE - 1)) * vectors;
        float weight = weights[edge];
        for (int k = 0; k < vectors; k++) target[k] += weight * source[k];
    }
    for (int64_t first = 0; first < count; first += BLOCK)
        from_panel(y, (float *)sums + first * width, n, tile * TILE + first, least(BLOCK, count - first), rows, width);
}

/* `room` holds a panel, and then a tile for each thread. */
static void sweep_tiles(float *y, const float *x, const float *gain, const int32_t *starts, const uint32_t *codes,
                        const float *weights, float *room, int64_t n, int64_t batch, int64_t threads) {
    int64_t seats = 0;
#pragma omp parallel num_threads(threads)
    {
        vector *sums = (vector *)(room + (n + TILE * __atomic_fetch_add(&seats, 1, __ATOMIC_RELAXED)) * WIDE);
        for (int64_t row = 0; row < batch; row += WIDE) {
            int64_t rows = least(WIDE, batch - row);
            fill_panel(room, x + row * n, gain, n, rows, rows > NARROW ? WIDE : NARROW);
#pragma omp for schedule(dynamic)
            for (int64_t tile = 0; tile < (n + TILE - 1) / TILE; tile++)
                if (rows > NARROW) scatter_tile(y + row * n, room, sums, starts, codes, weights, n, tile, rows, WIDE);
                else scatter_tile(y + row * n, room, sums, starts, codes, weights, n, tile, rows, NARROW);
        }
    }
}

enum { SLICE = 8 };
typedef double pair __attribute__((aligned(4), may_alias)); /* two floats, fetched as one */

/* Loads are what limits this method, so four sources take one. The processor is little-endian. */
INLINE void read_four(uint64_t *four, const uint16_t *sources) {
    uint64_t packed;
    memcpy(&packed, sources, sizeof packed);
    uint32_t low = packed, high = packed >> 32;
    four[0] = low & 0xffff, four[1] = low >> 16, four[2] = high & 0xffff, four[3] = high >> 16;
}

#if LANES == 16
typedef vector line_part;
enum { LINE_PARTS = 1 };

INLINE vector gather_line(const pair *neurons, const uint16_t *sources) {
    uint64_t source[SLICE];
    read_four(source, sources);
    read_four(source + 4, sources + 4);
    __m512d line = _mm512_set1_pd(neurons[source[0]]);
#pragma GCC unroll 8
    for (int k = 1; k < SLICE; k++) line = _mm512_mask_mov_pd(line, 1 << k, _mm512_set1_pd(neurons[source[k]]));
    return (vector)line;
}

/* Adds two edges to each of a slice's targets. */
INLINE void add_lines(line_part *even, line_part *odd, const pair *neurons, const uint16_t *sources,
                      const float *weights) {
    vector both = *(const vector *)weights;
    *even += SHUFFLE(both, both, ZIP(0)) * gather_line(neurons, sources);
    *odd += SHUFFLE(both, both, ZIP(SLICE)) * gather_line(neurons, sources + SLICE);
}
#else
typedef float line_part __attribute__((vector_size(16), aligned(4), may_alias));
typedef double two_pairs __attribute__((vector_size(16)));
enum { LINE_PARTS = SLICE / 2 };

INLINE void add_line(line_part *sums, const pair *neurons, const uint16_t *sources, const float *weights) {
    for (int k = 0; k < SLICE; k += 4) {
        line_part four = *(const line_part *)(weights + k);
        uint64_t source[4];
        read_four(source, sources + k);
        two_pairs first = {neurons[source[0]], neurons[source[1]]};
        two_pairs second = {neurons[source[2]], neurons[source[3]]};
        sums[k / 2] += (line_part){four[0], four[0], four[1], four[1]} * (line_part)first;
        sums[k / 2 + 1] += (line_part){four[2], four[2], four[3], four[3]} * (line_part)second;
    }
}

INLINE void add_lines(line_part *even, line_part *odd, const pair *neurons, const uint16_t *sources,
                      const float *weights) {
    add_line(even, neurons, sources, weights);
    add_line(odd, neurons, sources + SLICE, weights + SLICE);
}
#endif

/* A slice is SLICE targets of about equal degree. Its first line lists them, and each further line has a source for
 * each. Neuron n, which is 0, fills the gaps. Even and odd lines have a sum each, as the edges in `gather_rows` do. */
static void sum_slices(const upcoming *next, int64_t row, float *sums, const float *panel, const int32_t *starts,
                       const uint16_t *lines, const float *weights, int64_t n, int64_t thread, int64_t threads) {
    for (int64_t slice = thread; slice < blocks_of(SLICE, n); slice += threads) {
        for (const upcoming *array = next; array->at; array++) fetch_cell(array, row + slice % 2, slice * SLICE);
        line_part even[LINE_PARTS] = {0}, odd[LINE_PARTS] = {0};
        for (int64_t line = starts[slice] + 1; line < starts[slice + 1]; line += 2)
            add_lines(even, odd, (const pair *)panel, lines + line * SLICE, weights + line * SLICE);
        for (int k = 0; k < LINE_PARTS; k++) ((line_part *)sums)[slice * LINE_PARTS + k] = even[k] + odd[k];
    }
}

/* The sums go to their targets only afterwards, or they would push the panel out of the innermost cache. */
static void sweep_pairs(const upcoming *next, float *y, const float *x, const float *gain, const int32_t *starts,
                        const uint16_t *lines, const float *weights, float *panel, int64_t n, int64_t batch,
                        int64_t threads) {
    float *sums = panel + 2 * SLICE * blocks_of(SLICE, n + 1);
    for (int64_t row = 0; row < batch; row += 2) {
        int64_t other = least(row + 1, batch - 1);
        SIMD for (int64_t i = 0; i < n; i++) {
            panel[2 * i] = x[row * n + i] * (gain ? gain[i] : 1.0f);
            panel[2 * i + 1] = x[other * n + i] * (gain ? gain[i] : 1.0f);
        }
        panel[2 * n] = panel[2 * n + 1] = 0;
        ON_EACH_THREAD(sum_slices(next, row, sums, panel, starts, lines, weights, n, thread, threads));
        for (int64_t slice = 0; slice < blocks_of(SLICE, n); slice++) {
            const uint16_t *targets = lines + (int64_t)starts[slice] * SLICE;
            for (int k = 0; k < SLICE; k++) ((pair *)panel)[targets[k]] = ((pair *)sums)[slice * SLICE + k];
        }
        SIMD for (int64_t i = 0; i < n; i++) {
            y[other * n + i] = panel[2 * i + 1];
            y[row * n + i] = panel[2 * i];
        }
    }
}

void sweep_before(const upcoming *next, int64_t method, float *y, const float *x, const float *gain, EDGES(),
                  float *room, int64_t n, int64_t batch, int64_t threads) {
    if (method == BY_PAIRS) sweep_pairs(next, y, x, gain, starts, edges, weights, room, n, batch, threads);
    else if (method == BY_ROWS) sweep_rows(next, y, x, gain, starts, edges, weights, room, n, batch, threads);
    else if (method == BY_SPIKES)
        sweep_spikes(next, y, x, gain, starts, edges, weights, (spiker *)room, n, batch, threads);
    else if (method == BY_TILES) sweep_tiles(y, x, gain, starts, edges, weights, room, n, batch, threads);
    else memset(y, 0, batch * n * sizeof(float));
}

void sweep_by(int64_t method, float *y, const float *x, const float *gain, EDGES(), float *room, int64_t n,
              int64_t batch, int64_t threads) {
    upcoming next[] = {{y, n * sizeof(float), sizeof(float)}, {NULL}};
    sweep_before(next, method, y, x, gain, starts, edges, weights, room, n, batch, threads);
}
