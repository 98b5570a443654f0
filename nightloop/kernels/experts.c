/* A mixture's routed experts. Each takes its own tokens through its whole MLP, a few at a time, within the cache.
 *
 * A choice is one token's use of one expert: token t's are t * each, ..., t * each + each - 1. Sorted by expert, the
 * choices are the rows of every array here that is neither the tokens' nor the experts'.
 */
#include "bf16.h"
#include "gate.h"
#include "product.h"

enum { AT_A_TIME = 128 };

/* `width` and `hidden` are whole vectors. */
typedef struct {
    const float *x;                /* [tokens, width] */
    const float *weights;          /* [tokens, each] */
    const float *up, *gate, *down; /* [experts, hidden, width] twice, then [experts, width, hidden]; or no gate */
    const int64_t *choice_of_row, *row_of_choice;
    const int64_t *first_row; /* [experts + 1] */
    void *kept;               /* [rows, 1 or 2, hidden]: up's and gate's outputs, bf16 if `is_bf16`; or none */
    int64_t tokens, each, experts, width, hidden, kind, is_bf16;
} mixture;

/* A stable counting sort. `first_row` comes zeroed. */
void sort_choices(int64_t *choice_of_row, int64_t *row_of_choice, int64_t *first_row, const int64_t *chosen,
                  int64_t choices, int64_t experts, int64_t threads) {
    int64_t *counts = first_row + 1;
    for (int64_t choice = 0; choice < choices; choice++) row_of_choice[choice] = counts[chosen[choice]]++;
    for (int64_t expert = 0; expert < experts; expert++) first_row[expert + 1] += first_row[expert];
    for (int64_t choice = 0; choice < choices; choice++) {
        row_of_choice[choice] += first_row[chosen[choice]];
        choice_of_row[row_of_choice[choice]] = choice;
    }
}

INLINE int64_t projected_width(mixture m) { return m.gate ? 2 * m.hidden : m.hidden; }

/* Copies the token of each of `count` rows. */
static void gather(float *to, const float *of_tokens, mixture m, int64_t first, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        int64_t token = m.choice_of_row[first + i] / m.each;
        copy_rows(to + i * spaced(m.width), 0, of_tokens + token * m.width, 0, 1, m.width);
    }
}

/* Sums the rows of each token's choices, which are weighted if there are `weights`. */
static void sum_choices(float *sums, const float *of_rows, const float *weights, mixture m, int64_t threads) {
    PARALLEL_ROWS for (int64_t token = 0; token < m.tokens; token++)
        for (int64_t j = 0; j < m.width; j += LANES) {
            vector sum = {0};
            for (int64_t choice = token * m.each; choice < (token + 1) * m.each; choice++) {
                float weight = weights ? weights[choice] : 1;
                sum += weight * *(const vector *)(of_rows + m.row_of_choice[choice] * m.width + j);
            }
            *(vector *)(sums + token * m.width + j) = sum;
        }
}

/* `projected` has up's outputs and then gate's. The hidden units take the place of up's. */
INLINE void activate_row(int kind, float *projected, mixture m, float limit) {
    float *up = projected, *gate = projected + m.hidden;
    if (m.gate) {
        SIMD for (int64_t j = 0; j < m.hidden; j++) up[j] = gated_unit(kind, up[j], gate[j], limit).value;
    } else {
        SIMD for (int64_t j = 0; j < m.hidden; j++) up[j] = plain_unit(kind, up[j]).value;
    }
}

static void expert_forward(float *outputs, mixture m, float limit, int64_t expert, float *room) {
    int64_t width = m.width, hidden = m.hidden, both = projected_width(m), own = expert * hidden * width;
    float *inward = room;                                /* [width, both]: up and gate, transposed */
    float *outward = inward + width * spaced(both);      /* [hidden, width]: down, transposed */
    float *x = outward + hidden * spaced(width);         /* [AT_A_TIME, width] */
    float *projected = x + AT_A_TIME * spaced(width);    /* [AT_A_TIME, both] */
    copy_turned(inward, spaced(both), m.up + own, width, hidden, width);
    if (m.gate) copy_turned(inward + hidden, spaced(both), m.gate + own, width, hidden, width);
    copy_turned(outward, spaced(width), m.down + own, hidden, width, hidden);

    for (int64_t first = m.first_row[expert]; first < m.first_row[expert + 1]; first += AT_A_TIME) {
        int64_t count = least(AT_A_TIME, m.first_row[expert + 1] - first);
        gather(x, m.x, m, first, count);
        strided x_rows = {x, spaced(width), 1};
        product_in(m.is_bf16, projected, spaced(both), x_rows, inward, spaced(both), count, both, width, 0);
        for (int64_t i = 0; i < count; i++) {
            float *row = projected + i * spaced(both);
            if (m.kept) store_span(m.is_bf16, m.kept, (first + i) * both, row, both);
            WITH_KIND(m.kind, activate_row, row, m, limit);
        }
        strided units = {projected, spaced(both), 1};
        product_in(m.is_bf16, outputs + first * width, width, units, outward, spaced(width), count, width, hidden, 0);
    }
}

/* y is [tokens, width], and `outputs` is room for [rows, width]. */
void experts_forward(float *y, float *outputs, const mixture *given, float limit, int64_t threads) {
    mixture m = *given;
    int64_t floats = (m.width + AT_A_TIME) * spaced(projected_width(m)) + (m.hidden + AT_A_TIME) * spaced(m.width);
    PARALLEL for (int64_t task = 0; task < least(threads, m.experts); task++) {
        float *room = scratch(floats);
        for (int64_t expert = task; expert < m.experts; expert += threads)
            if (m.first_row[expert] < m.first_row[expert + 1]) expert_forward(outputs, m, limit, expert, room);
        free(room);
    }
    sum_choices(y, outputs, m.weights, m, threads);
}

/* `projected` becomes its own gradient. `units` comes as the hidden units' gradient before the choice's `weight`, and
 * becomes those units, weighted. This returns the gradient of `weight`. */
INLINE float activate_row_backward(int kind, float *projected, float *units, float weight, mixture m, float limit) {
    float *up = projected, *gate = projected + m.hidden, d_weight = 0;
    if (m.gate) {
        SIMD_SUM(d_weight) for (int64_t j = 0; j < m.hidden; j++) {
            hidden_unit unit = gated_unit(kind, up[j], gate[j], limit);
            d_weight += units[j] * unit.value;
            up[j] = weight * units[j] * unit.by_up;
            gate[j] = weight * units[j] * unit.by_gate;
            units[j] = weight * unit.value;
        }
    } else {
        SIMD_SUM(d_weight) for (int64_t j = 0; j < m.hidden; j++) {
            hidden_unit unit = plain_unit(kind, up[j]);
            d_weight += units[j] * unit.value;
            up[j] = weight * units[j] * unit.by_up;
            units[j] = weight * unit.value;
        }
    }
    return d_weight;
}

typedef struct {
    float *rows, *weights, *up, *gate, *down;
} gradients;

static void expert_backward(gradients d, const float *d_y, mixture m, float limit, int64_t expert, float *room) {
    int64_t width = m.width, hidden = m.hidden, both = projected_width(m), own = expert * hidden * width;
    float *x = room;                                      /* [AT_A_TIME, width] */
    float *d_output = x + AT_A_TIME * spaced(width);      /* [AT_A_TIME, width] */
    float *units = d_output + AT_A_TIME * spaced(width);  /* [AT_A_TIME, hidden] */
    float *projected = units + AT_A_TIME * spaced(hidden); /* [AT_A_TIME, both] */

    int64_t first = m.first_row[expert];
    do { /* also for an expert without tokens, whose gradients are then sums of nothing */
        int64_t count = least(AT_A_TIME, m.first_row[expert + 1] - first);
        int has_begun = first > m.first_row[expert];
        gather(d_output, d_y, m, first, count);
        strided d_output_rows = {d_output, spaced(width), 1}, d_output_columns = {d_output, 1, spaced(width)};
        product_in(m.is_bf16, units, spaced(hidden), d_output_rows, m.down + own, hidden, count, hidden, width, 0);
        for (int64_t i = 0; i < count; i++) {
            int64_t choice = m.choice_of_row[first + i];
            float *row = projected + i * spaced(both), *row_units = units + i * spaced(hidden);
            load_span(m.is_bf16, row, m.kept, (first + i) * both, both);
            d.weights[choice] = WITH_KIND(m.kind, activate_row_backward, row, row_units, m.weights[choice], m, limit);
        }
        product_in(m.is_bf16, d.down + own, hidden, d_output_columns, units, spaced(hidden), width, hidden, count,
                   has_begun);

        gather(x, m.x, m, first, count);
        for (int64_t part = 0; part < both; part += hidden) {
            const float *matrix = (part ? m.gate : m.up) + own;
            float *d_matrix = (part ? d.gate : d.up) + own;
            strided d_rows = {projected + part, spaced(both), 1}, d_columns = {projected + part, 1, spaced(both)};
            product_in(m.is_bf16, d.rows + first * width, width, d_rows, matrix, width, count, width, hidden, part > 0);
            product_in(m.is_bf16, d_matrix, width, d_columns, x, spaced(width), hidden, width, count, has_begun);
        }
        first += count;
    } while (first < m.first_row[expert + 1]);
}

/* `d_rows` is room for [rows, width]. */
void experts_backward(float *d_x, float *d_weights, float *d_up, float *d_gate, float *d_down, float *d_rows,
                      const float *d_y, const mixture *given, float limit, int64_t threads) {
    mixture m = *given;
    gradients d = {.rows = d_rows, .weights = d_weights, .up = d_up, .gate = d_gate, .down = d_down};
    PARALLEL for (int64_t task = 0; task < least(threads, m.experts); task++) {
        float *room = scratch(AT_A_TIME * (2 * spaced(m.width) + spaced(m.hidden) + spaced(projected_width(m))));
        for (int64_t expert = task; expert < m.experts; expert += threads)
            expert_backward(d, d_y, m, limit, expert, room);
        free(room);
    }
    sum_choices(d_x, d_rows, NULL, m, threads);
}
