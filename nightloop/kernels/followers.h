/* One position's followers, group by group. models/modules/recall.py explains the terms.
 *
 * No loop here has a length that depends on what a group found, as the processor would often guess it wrong.
 */
#pragma once
#include "product.h"
#include "rows.h"

enum { NO_FOLLOWER = -1 };

/* Neighbouring slots that belong to one group. Their followers are tokens[first] and the `found` - 1 after it. */
typedef struct {
    int32_t group, slots, first, found;
} run;

/* The followers that were found, without gaps. An array with an entry for each has `count` + LANES entries. */
typedef struct {
    int64_t n_groups, n_runs, found;
    run *runs;
    int32_t *tokens;
} follower_list;

/* An empty list for `count` slots, which belong to `groups`. The caller frees its `runs`. */
static inline follower_list list_for(const int64_t *groups, int64_t count, int64_t n_groups) {
    run *runs = (run *)scratch(count * sizeof(run) / sizeof(float) + count + LANES);
    follower_list list = {.n_groups = n_groups, .runs = runs, .tokens = (int32_t *)(runs + count)};
    for (int64_t f = 0; f < count; f++) {
        if (f == 0 || groups[f] != groups[f - 1]) runs[list.n_runs++].group = groups[f];
        runs[list.n_runs - 1].slots++;
    }
    return list;
}

/* Copies the followers that these slots hold to the front of `tokens`. Returns how many there are. */
INLINE int64_t close_gaps(int32_t *tokens, const int64_t *followers, int64_t slots) {
    int64_t found = 0;
#ifdef __AVX512F__
    for (int64_t f = 0; f < slots; f += 8) {
        __mmask8 inside = (1 << least(slots - f, 8)) - 1;
        __m256i next = _mm512_cvtepi64_epi32(_mm512_maskz_loadu_epi64(inside, followers + f));
        __mmask8 held = _mm256_mask_cmpge_epi32_mask(inside, next, _mm256_setzero_si256());
        _mm256_storeu_si256((__m256i *)(tokens + found), _mm256_maskz_compress_epi32(held, next));
        found += __builtin_popcount(held);
    }
#else
    for (int64_t f = 0; f < slots; f++) {
        tokens[found] = followers[f];
        found += tokens[found] >= 0;
    }
#endif
    return found;
}

/* Fills the list from one position's slots. Returns its highest token, or 0. */
INLINE int32_t read_followers(follower_list *list, const int64_t *followers) {
    int64_t found = 0;
    for (run *own = list->runs; own < list->runs + list->n_runs; own++) {
        own->first = found;
        own->found = close_gaps(list->tokens + found, followers, own->slots);
        found += own->found;
        followers += own->slots;
    }
    list->found = found;
    memset(list->tokens + found, 0, sizeof(int32_t) * LANES);
    int32_t highest = 0;
    for (int64_t f = 0; f < in_whole_vectors(found); f++)
        highest = list->tokens[f] > highest ? list->tokens[f] : highest;
    return highest;
}

/* Gives each follower its group's value. */
INLINE void spread(float *by_follower, const float *by_group, const follower_list *list) {
    for (const run *own = list->runs; own < list->runs + list->n_runs; own++)
        for (int64_t f = 0; f < own->slots; f += LANES)
            *(vector *)(by_follower + own->first + f) = by_group[own->group] + (vector){0};
}

INLINE void count_by_group(float *counts, const follower_list *list) {
    memset(counts, 0, sizeof(float) * list->n_groups);
    for (const run *own = list->runs; own < list->runs + list->n_runs; own++) counts[own->group] += own->found;
}

INLINE void sum_by_group(float *sums, const float *by_follower, const follower_list *list) {
    integers lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    for (int64_t first = 0; first < list->n_groups; first += LANES) {
        vector parts[LANES] = {0};
        for (const run *own = list->runs; own < list->runs + list->n_runs; own++) {
            if (own->group < first || own->group >= first + LANES) continue;
            for (int32_t f = 0; f < own->slots; f += LANES) {
                vector next = *(const vector *)(by_follower + own->first + f);
                parts[own->group - first] += either(lanes < own->found - f, next, (vector){0});
            }
        }
        float whole[LANES];
        sum_each(whole, parts, LANES);
        memcpy(sums + first, whole, sizeof(float) * least(LANES, list->n_groups - first));
    }
}
