/* Recall's lookups, and the mixing of what they find into the logits. models/modules/recall.py explains the terms. */
#include "scalar.h"

enum { NO_FOLLOWER = -1, TOKEN_BITS = 20, CHECK_BITS = 16, HASH_PRIME = 2147483647 };
/* A memory is far larger than the cache, so its rows are asked for this many lookups ahead. */
enum { AHEAD = 16 };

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

void remembered_followers(int64_t *followers, const int64_t *entries, const int64_t *hashes, const int64_t *places,
                          int64_t positions, int64_t orders, int64_t rows, int64_t slots, int64_t skip_own,
                          int64_t threads) {
    int64_t last = positions * orders - 1;
    PARALLEL_ROWS for (int64_t position = 0; position < positions; position++)
        for (int64_t i = position * orders; i < (position + 1) * orders; i++) {
            const int64_t *later = entries + row_of(hashes[least(i + AHEAD, last)], rows) * slots;
            __builtin_prefetch(later);
            __builtin_prefetch(later + slots - 1);
            const int64_t *row = entries + row_of(hashes[i], rows) * slots;
            int64_t check = places[position] < 0 ? -1 : suffix_check(hashes[i], rows);
            int64_t skipped = skip_own ? places[position] : -1;
            SIMD for (int64_t k = 0; k < slots; k++) {
                int64_t is_suffix = (row[k] >> TOKEN_BITS & ((1 << CHECK_BITS) - 1)) == check;
                int64_t is_elsewhere = row[k] >> (TOKEN_BITS + CHECK_BITS) != skipped;
                followers[i * slots + k] = is_suffix & is_elsewhere ? row[k] & ((1 << TOKEN_BITS) - 1) : NO_FOLLOWER;
            }
        }
}

/* On one thread, since two positions may want the same slot. */
void remember(int64_t *entries, const int64_t *hashes, const int64_t *places, const int64_t *next_ids,
              int64_t positions, int64_t orders, int64_t rows, int64_t slots, int64_t threads) {
    for (int64_t position = 0; position < positions; position++) {
        int64_t place = places[position], follower = next_ids[position];
        if (place < 0) continue;
        int64_t column = (place + follower) % slots;
        for (int64_t i = position * orders; i < (position + 1) * orders; i++) {
            int64_t *slot = entries + row_of(hashes[i], rows) * slots + column;
            int64_t offered = (place << CHECK_BITS | suffix_check(hashes[i], rows)) << TOKEN_BITS | follower;
            *slot = greatest(*slot, offered);
        }
    }
}

/* Copies the followers that were found, and their groups, to the front. Returns how many there are. */
INLINE int64_t found_followers(int32_t *tokens, int32_t *their_groups, const int64_t *followers, const int64_t *groups,
                               int64_t count) {
    int64_t found = 0;
    for (int64_t f = 0; f < count; f++) {
        tokens[found] = followers[f];
        their_groups[found] = groups[f];
        found += followers[f] != NO_FOLLOWER;
    }
    return found;
}

/* Adds values to their groups' sums. A run of one group is summed in a register, as memory would make each add wait. */
INLINE void add_by_group(float *sums, const float *values, const int32_t *group, int64_t count) {
    for (int64_t f = 0; f < count;) {
        int32_t own = group[f];
        float sum = 0;
        while (f < count && group[f] == own) sum += values[f++];
        sums[own] += sum;
    }
}

/* The evidence before its logarithm. It must come zeroed. */
void follower_evidence(float *evidence, const int64_t *followers, const int64_t *groups, int64_t rows, int64_t count,
                       int64_t n_groups, int64_t threads) {
    PARALLEL_ROWS for (int64_t row = 0; row < rows; row++) {
        int32_t tokens[count + LANES], group[count];
        int64_t found = found_followers(tokens, group, followers + row * count, groups, count);
        for (int lane = 0; lane < LANES; lane++) tokens[found + lane] = NO_FOLLOWER;
        float *counts = evidence + row * 2 * n_groups, *agreement = counts + n_groups;
        float ones[count + LANES], seconders[count + LANES];
        for (int64_t first = 0; first < found; first += LANES) {
            integers own, same = {0};
            memcpy(&own, tokens + first, sizeof own);
            for (int64_t other = 0; other < found; other++) same -= own == tokens[other];
            *(vector *)(ones + first) = 1 + (vector){0};
            *(vector *)(seconders + first) = __builtin_convertvector(same - 1, vector);
        }
        add_by_group(counts, ones, group, found);
        add_by_group(agreement, seconders, group, found);
        SIMD for (int64_t g = 0; g < n_groups; g++) agreement[g] /= counts[g] < 1 ? 1 : counts[g];
    }
}

/* `unmixed` [rows, count] keeps the log-probability that each found follower's token had before any share. */
void favour_forward(float *mixed, float *unmixed, const float *logits, const float *trust, const int64_t *followers,
                    const int64_t *groups, const int32_t *first_seen, int64_t rows, int64_t length, int64_t width,
                    int64_t count, int64_t n_groups, int64_t threads) {
    PARALLEL_ROWS for (int64_t band = 0; band < rows; band += BAND) {
        float *shares_by_token = scratch(width);
        for (int64_t row = band; row < least(band + BAND, rows); row++) {
            const float *bonus = trust + row * (2 * n_groups + 1), if_seen = bonus[2 * n_groups];
            const int32_t *first = first_seen + row / length * width, t = row % length;
            float *out = mixed + row * width, *before = unmixed + row * count, share[n_groups], sum = 0;
            int32_t tokens[count], group[count];
            int64_t found = found_followers(tokens, group, followers + row * count, groups, count);

            SIMD for (int64_t v = 0; v < width; v++) out[v] = logits[row * width + v] + (first[v] <= t ? if_seen : 0);
            for (int64_t f = 0; f < found; f++) out[tokens[f]] += bonus[group[f]];
            float top = largest(out, width);
            SIMD_SUM(sum) for (int64_t v = 0; v < width; v++) sum += exponential(out[v] - top);
            float log_sum = top + logf(sum);
            SIMD for (int64_t v = 0; v < width; v++) out[v] -= log_sum;

            SIMD for (int64_t g = 0; g < n_groups; g++) share[g] = exponential(bonus[n_groups + g]);
            for (int64_t f = 0; f < found; f++) {
                before[f] = out[tokens[f]];
                shares_by_token[tokens[f]] += share[group[f]];
            }
            for (int64_t f = 0; f < found; f++) {
                if (shares_by_token[tokens[f]] == 0) continue; /* an earlier follower was the same token */
                out[tokens[f]] = logf(exponential(before[f]) + shares_by_token[tokens[f]]);
                shares_by_token[tokens[f]] = 0;
            }
        }
        free(shares_by_token);
    }
}

/* d_trust must come zeroed. */
void favour_backward(float *d_logits, float *d_trust, const float *d_mixed, const float *mixed, const float *unmixed,
                     const float *trust, const int64_t *followers, const int64_t *groups, const int32_t *first_seen,
                     int64_t rows, int64_t length, int64_t width, int64_t count, int64_t n_groups, int64_t threads) {
    PARALLEL_ROWS for (int64_t row = 0; row < rows; row++) {
        const float *out = mixed + row * width, *d_out = d_mixed + row * width, *before = unmixed + row * count;
        const float *log_share = trust + row * (2 * n_groups + 1) + n_groups;
        const int32_t *first = first_seen + row / length * width, t = row % length;
        float *d = d_logits + row * width, *d_bonus = d_trust + row * (2 * n_groups + 1), total = 0, d_if_seen = 0;
        int32_t tokens[count], group[count];
        int64_t found = found_followers(tokens, group, followers + row * count, groups, count);

        /* The rows are read in order first: picking tokens out of them would miss the cache each time. */
        SIMD_SUM(total) for (int64_t v = 0; v < width; v++) total += d_out[v];
        SIMD for (int64_t v = 0; v < width; v++) d[v] = exponential(out[v]);

        /* A token's gradient is split between the softmax and the shares, as its probability was. */
        float through_softmax[count], through_share[count], probability[count];
        SIMD for (int64_t f = 0; f < found; f++) {
            through_softmax[f] = d_out[tokens[f]] * exponential(before[f] - out[tokens[f]]);
            through_share[f] = d_out[tokens[f]] * exponential(log_share[group[f]] - out[tokens[f]]);
            probability[f] = exponential(before[f]);
        }
        SIMD_SUM(total) for (int64_t f = 0; f < found; f++) total -= through_share[f];
        SIMD for (int64_t v = 0; v < width; v++) d[v] = d_out[v] - d[v] * total;
        SIMD for (int64_t f = 0; f < found; f++) through_softmax[f] -= probability[f] * total;
        for (int64_t f = 0; f < found; f++) d[tokens[f]] = through_softmax[f];
        add_by_group(d_bonus, through_softmax, group, found);
        add_by_group(d_bonus + n_groups, through_share, group, found);
        SIMD_SUM(d_if_seen) for (int64_t v = 0; v < width; v++) d_if_seen += first[v] <= t ? d[v] : 0;
        d_bonus[2 * n_groups] = d_if_seen;
    }
}
