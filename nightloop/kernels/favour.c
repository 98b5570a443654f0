/* The mixing of recall's followers into the logits. A row of `trust` has the bonuses, the log-shares, and one more. */
#include "followers.h"

/* Adds the bonuses to one row's logits, which are at `t` in a sequence whose tokens are seen from `first` on. */
INLINE void boost(int is_bf16, float *boosted, const void *logits, int64_t row, int64_t width, const float *trust,
                  const int32_t *first, int32_t t, const follower_list *list, float *bonuses) {
    float if_seen = trust[2 * list->n_groups];
    SIMD for (int64_t v = 0; v < width; v++)
        boosted[v] = load(is_bf16, logits, row * width + v) + (first[v] <= t ? if_seen : 0);
    spread(bonuses, trust, list);
    for (int64_t f = 0; f < list->found; f++) boosted[list->tokens[f]] += bonuses[f];
}

INLINE float sum_of_seen(const float *values, const int32_t *first, int32_t t, int64_t width) {
    vector sums = {0};
    int64_t v = 0;
    for (; v + LANES <= width; v += LANES) {
        integers firsts;
        memcpy(&firsts, first + v, sizeof firsts);
        sums += either(firsts <= t, *(const vector *)(values + v), (vector){0});
    }
    float sum = sum_of_lanes(sums);
    for (; v < width; v++) sum += first[v] <= t ? values[v] : 0;
    return sum;
}

/* `unmixed` [rows, count] keeps the log-probability that each found follower's token had before any share. */
void favour_forward(float *mixed, float *unmixed, const float *logits, const float *trust, const int64_t *followers,
                    const int64_t *groups, const int32_t *first_seen, int64_t rows, int64_t length, int64_t width,
                    int64_t count, int64_t n_groups, int64_t threads) {
    PARALLEL_ROWS for (int64_t band = 0; band < rows; band += BAND) {
        follower_list list = list_for(groups, count, n_groups);
        const int32_t *tokens = list.tokens;
        float *shares_by_token = scratch(2 * width), *powers = shares_by_token + width;
        float by_follower[count + LANES], share[n_groups];
        for (int64_t row = band; row < least(band + BAND, rows); row++) {
            const float *own_trust = trust + row * (2 * n_groups + 1);
            const int32_t *first = first_seen + row / length * width;
            float *out = mixed + row * width, *before = unmixed + row * count;
            read_followers(&list, followers + row * count);

            boost(0, out, logits, row, width, own_trust, first, row % length, &list, by_follower);
            float top = largest(out, width);
            float log_sum = top + logf(exponentiate(powers, out, top, width));
            SIMD for (int64_t v = 0; v < width; v++) out[v] -= log_sum;

            SIMD for (int64_t g = 0; g < n_groups; g++) share[g] = exponential(own_trust[n_groups + g]);
            spread(by_follower, share, &list);
            for (int64_t f = 0; f < list.found; f++) {
                before[f] = out[tokens[f]];
                shares_by_token[tokens[f]] += by_follower[f];
            }
            for (int64_t f = 0; f < list.found; f++) {
                if (shares_by_token[tokens[f]] == 0) continue; /* an earlier follower was the same token */
                out[tokens[f]] = logf(exponential(before[f]) + shares_by_token[tokens[f]]);
                shares_by_token[tokens[f]] = 0;
            }
        }
        free(shares_by_token);
        free(list.runs);
    }
}

void favour_backward(float *d_logits, float *d_trust, const float *d_mixed, const float *mixed, const float *unmixed,
                     const float *trust, const int64_t *followers, const int64_t *groups, const int32_t *first_seen,
                     int64_t rows, int64_t length, int64_t width, int64_t count, int64_t n_groups, int64_t threads) {
    PARALLEL_ROWS for (int64_t band = 0; band < rows; band += BAND) {
        follower_list list = list_for(groups, count, n_groups);
        const int32_t *tokens = list.tokens;
        float log_shares[count + LANES], through_softmax[count + LANES], through_share[count + LANES];
        for (int64_t row = band; row < least(band + BAND, rows); row++) {
            const float *out = mixed + row * width, *d_out = d_mixed + row * width, *before = unmixed + row * count;
            float *d = d_logits + row * width, *d_own_trust = d_trust + row * (2 * n_groups + 1);
            read_followers(&list, followers + row * count);
            spread(log_shares, trust + row * (2 * n_groups + 1) + n_groups, &list);

            /* The rows are read in order first: picking tokens out of them would miss the cache each time. */
            float total = sum_of(d_out, width);
            SIMD for (int64_t v = 0; v < width; v++) d[v] = exponential(out[v]);

            /* A token's gradient is split between the softmax and the shares, as its probability was. */
            SIMD for (int64_t f = 0; f < list.found; f++) {
                through_softmax[f] = d_out[tokens[f]] * exponential(before[f] - out[tokens[f]]);
                through_share[f] = d_out[tokens[f]] * exponential(log_shares[f] - out[tokens[f]]);
            }
            total -= sum_of(through_share, list.found);
            SIMD for (int64_t v = 0; v < width; v++) d[v] = d_out[v] - d[v] * total;
            SIMD for (int64_t f = 0; f < list.found; f++) through_softmax[f] -= exponential(before[f]) * total;
            for (int64_t f = 0; f < list.found; f++) d[tokens[f]] = through_softmax[f];
            sum_by_group(d_own_trust, through_softmax, &list);
            sum_by_group(d_own_trust + n_groups, through_share, &list);
            d_own_trust[2 * n_groups] = sum_of_seen(d, first_seen + row / length * width, row % length, width);
        }
        free(list.runs);
    }
}

/* The cross-entropy of each row of the mixed logits, which are never written, and the gradients of its mean.
 *
 * The target's probability is (its softmax + its followers' shares) / (1 + all followers' shares). So the logits get
 * the usual gradient, times the part of that numerator which is the softmax's.
 */
void favoured_cross_entropy(float *nats, void *d_logits, float *d_trust, int64_t *is_damaged, const void *logits,
                            const int64_t *targets, int64_t is_bf16, const float *trust, const int64_t *followers,
                            const int64_t *groups, const int32_t *first_seen, int64_t rows, int64_t length,
                            int64_t width, int64_t count, int64_t n_groups, int64_t threads) {
    int64_t row_bytes = width * (is_bf16 ? 2 : 4), room = in_whole_vectors(n_groups);
    PARALLEL_ROWS for (int64_t band = 0; band < rows; band += BAND) {
        follower_list list = list_for(groups, count, n_groups);
        const int32_t *tokens = list.tokens;
        float *slope = scratch(width), by_follower[count + LANES];
        float *counts = scratch(5 * room), *hits = counts + room, *log_share = hits + room;
        float *to_all = log_share + room, *to_target = to_all + room; /* the shares that each group gives */
        for (int64_t row = band; row < least(band + BAND, rows); row++) {
            const float *own_trust = trust + row * (2 * n_groups + 1), weight = 1.0f / rows;
            const int32_t *first = first_seen + row / length * width, t = row % length, target = targets[row];
            float *d_own_trust = d_trust + row * (2 * n_groups + 1);
            if (read_followers(&list, followers + row * count) >= width) {
                __atomic_store_n(is_damaged, 1, __ATOMIC_RELAXED);
                break;
            }
            if (row + 1 < rows) prefetch_row(followers, row + 1, sizeof *followers * count);

            int64_t padded = in_whole_vectors(list.found); /* a loop's scalar end would cost more */
            SIMD for (int64_t f = 0; f < padded; f++) by_follower[f] = tokens[f] == target ? 1 : 0;
            sum_by_group(hits, by_follower, &list);
            count_by_group(counts, &list);
            memcpy(log_share, own_trust + n_groups, sizeof(float) * n_groups);
            SIMD for (int64_t g = 0; g < room; g++) {
                to_all[g] = counts[g] * exponential(log_share[g]);
                to_target[g] = hits[g] * exponential(log_share[g]);
            }
            float everything = 1 + sum_of(to_all, room), by_shares = sum_of(to_target, room);

            WITH_PRECISION(is_bf16, boost, slope, logits, row, width, own_trust, first, t, &list, by_follower);
            float top = largest(slope, width), below_top = slope[target] - top;
            if (row + 1 < rows) prefetch_row(logits, row + 1, row_bytes);
            float sum = exponentiate(slope, slope, top, width);
            float by_softmax = slope[target] / sum, likelihood = by_softmax + by_shares;
            /* Without a share, the softmax may be too small for a float. */
            nats[row] = by_shares == 0 ? logf(sum * everything) - below_top : logf(everything / likelihood);
            float softmaxs_part = by_shares == 0 ? 1 : by_softmax / likelihood;

            SIMD for (int64_t g = 0; g < room; g++) {
                float targets_part = by_shares == 0 ? 0 : to_target[g] / likelihood;
                to_all[g] = weight * (to_all[g] / everything - targets_part);
            }
            memcpy(d_own_trust + n_groups, to_all, sizeof(float) * n_groups);
            float scale = weight * softmaxs_part / sum;
            slope[target] -= sum;
            for (int64_t f = 0; f < list.found; f++) by_follower[f] = scale * slope[tokens[f]];
            d_own_trust[2 * n_groups] = scale * sum_of_seen(slope, first, t, width);
            WITH_PRECISION(is_bf16, store_scaled, d_logits, row * width, slope, scale, width);
            sum_by_group(d_own_trust, by_follower, &list);
        }
        free(counts);
        free(slope);
        free(list.runs);
    }
}
