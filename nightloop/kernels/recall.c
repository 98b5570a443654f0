/* Recall's lookups. models/modules/recall.py explains the terms. */
#include "followers.h"

enum { TOKEN_BITS = 20, CHECK_BITS = 16, HASH_PRIME = 2147483647 };
/* A memory is far larger than the cache, so its rows are asked for this many lookups ahead. */
enum { AHEAD = 16, ENTRIES_IN_A_LINE = 8 };

void suffix_hashes(int64_t *hashes, const int64_t *ids, const int64_t *multipliers, int64_t rows, int64_t length,
                   int64_t longest, int64_t threads) {
    PARALLEL_ROWS for (int64_t row = 0; row < rows; row++) {
        int64_t sum = 0, position = row % length;
        for (int64_t lag = 0; lag < longest; lag++) {
            if (lag <= position) sum += (ids[row - lag] + 1) * multipliers[lag];
            hashes[row * longest + lag] = sum % HASH_PRIME;
        }
    }
}

/* For one sequence and one order at a time, an open hash table has each suffix's latest position, plus 1. */
void latest_followers(int64_t *followers, const int64_t *hashes, const int64_t *ids, int64_t batch, int64_t length,
                      int64_t orders, int64_t count, int64_t threads) {
    int64_t cells = 1;
    while (cells < 4 * length) cells *= 2;
    PARALLEL for (int64_t task = 0; task < batch * orders; task++) {
        int64_t sequence = task / orders, first = sequence * length * orders + task % orders;
        int32_t *latest = (int32_t *)scratch(cells);
        for (int64_t t = 0; t < length; t++) {
            int64_t hash = hashes[first + t * orders], cell = hash & (cells - 1);
            while (latest[cell] && hashes[first + (latest[cell] - 1) * orders] != hash) cell = (cell + 1) & (cells - 1);
            int64_t *own = followers + (first + t * orders) * count;
            if (latest[cell]) {
                const int64_t *older = followers + (first + (latest[cell] - 1) * orders) * count;
                own[0] = ids[sequence * length + latest[cell]];
                for (int64_t k = 1; k < count; k++) own[k] = older[k - 1];
            } else {
                for (int64_t k = 0; k < count; k++) own[k] = NO_FOLLOWER;
            }
            latest[cell] = t + 1;
        }
        free(latest);
    }
}

INLINE int64_t row_of(int64_t hash, int64_t rows) { return (uint32_t)hash % (uint32_t)rows; }
INLINE int64_t suffix_check(int64_t hash, int64_t rows) {
    return (uint32_t)hash / (uint32_t)rows % ((1 << CHECK_BITS) - 1) + 1;
}

/* Each position's row of `followers` begins with a copy of its `n_others` others. */
void remembered_followers(int64_t *followers, const int64_t *others, const int64_t *entries, const int64_t *hashes,
                          const int64_t *places, int64_t n_others, int64_t positions, int64_t orders, int64_t rows,
                          int64_t slots, int64_t skip_own, int64_t threads) {
    int64_t last = positions * orders - 1;
    PARALLEL_ROWS for (int64_t position = 0; position < positions; position++) {
        int64_t *own = followers + position * (n_others + orders * slots);
        SIMD for (int64_t k = 0; k < n_others; k++) own[k] = others[position * n_others + k];
        own += n_others;
        for (int64_t i = position * orders; i < (position + 1) * orders; i++, own += slots) {
            const int64_t *later = entries + row_of(hashes[least(i + AHEAD, last)], rows) * slots;
            for (int64_t k = 0; k < slots; k += ENTRIES_IN_A_LINE) __builtin_prefetch(later + k);
            const int64_t *row = entries + row_of(hashes[i], rows) * slots;
            int64_t check = places[position] < 0 ? -1 : suffix_check(hashes[i], rows);
            int64_t skipped = skip_own ? places[position] : -1;
            SIMD for (int64_t k = 0; k < slots; k++) {
                int64_t is_suffix = (row[k] >> TOKEN_BITS & ((1 << CHECK_BITS) - 1)) == check;
                int64_t is_elsewhere = row[k] >> (TOKEN_BITS + CHECK_BITS) != skipped;
                own[k] = is_suffix & is_elsewhere ? row[k] & ((1 << TOKEN_BITS) - 1) : NO_FOLLOWER;
            }
        }
    }
}

INLINE int64_t column_of(int64_t place, int64_t follower, int64_t slots) {
    return (uint32_t)(place + follower) % (uint32_t)slots;
}

/* On one thread, since two positions may want the same slot. */
void remember(int64_t *entries, const int64_t *hashes, const int64_t *places, const int64_t *next_ids,
              int64_t positions, int64_t orders, int64_t rows, int64_t slots, int64_t threads) {
    for (int64_t position = 0; position < positions; position++) {
        int64_t later = least(position + AHEAD, positions - 1);
        const int64_t *later_column = entries + column_of(places[later], next_ids[later], slots);
        for (int64_t i = later * orders; i < (later + 1) * orders; i++)
            __builtin_prefetch(later_column + row_of(hashes[i], rows) * slots, 1);

        int64_t place = places[position], follower = next_ids[position];
        if (place < 0) continue;
        int64_t *column = entries + column_of(place, follower, slots);
        for (int64_t i = position * orders; i < (position + 1) * orders; i++) {
            int64_t *slot = column + row_of(hashes[i], rows) * slots;
            int64_t offered = (place << CHECK_BITS | suffix_check(hashes[i], rows)) << TOKEN_BITS | follower;
            *slot = greatest(*slot, offered);
        }
    }
}

/* The evidence before its logarithm. */
void follower_evidence(float *evidence, const int64_t *followers, const int64_t *groups, int64_t rows, int64_t count,
                       int64_t n_groups, int64_t threads) {
    PARALLEL_ROWS for (int64_t band = 0; band < rows; band += BAND) {
        follower_list list = list_for(groups, count, n_groups);
        const int32_t *tokens = list.tokens;
        float seconders[count + LANES];
        int32_t *tallies = NULL; /* by token. Only the entries of a row's own tokens mean anything. */
        int64_t room = 0;
        for (int64_t row = band; row < least(band + BAND, rows); row++) {
            int64_t highest = read_followers(&list, followers + row * count);
            if (row + 1 < rows) prefetch_row(followers, row + 1, sizeof *followers * count);
            if (highest >= room) {
                room = 2 * highest + 1;
                free(tallies);
                if (!(tallies = malloc(sizeof *tallies * room))) abort();
            }
            for (int64_t f = 0; f < list.found; f++) tallies[tokens[f]] = -1; /* none seconds itself */
            for (int64_t f = 0; f < list.found; f++) tallies[tokens[f]]++;
            for (int64_t f = 0; f < list.found; f++) seconders[f] = tallies[tokens[f]];

            float *counts = evidence + row * 2 * n_groups, *agreement = counts + n_groups;
            count_by_group(counts, &list);
            sum_by_group(agreement, seconders, &list);
            SIMD for (int64_t g = 0; g < n_groups; g++) agreement[g] /= counts[g] < 1 ? 1 : counts[g];
        }
        free(tallies);
        free(list.runs);
    }
}
