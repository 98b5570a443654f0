/* A mixture's routing: from each token's logits to its experts and their weights. It is too little work for threads. */
#include "rows.h"

enum { BY_SOFTMAX, BY_SIGMOID, BY_SQRT_SOFTPLUS };
static const float LEAST_SOFTPLUS = 1e-20f, LEAST_SUM = 1e-20f;

static void softmax(float *scores, const float *logits, int64_t tokens, int64_t experts) {
    for (int64_t first = 0; first < tokens * experts; first += experts) {
        float top = logits[first];
        for (int64_t i = first; i < first + experts; i++) top = logits[i] > top ? logits[i] : top;
        for (int64_t i = first; i < first + experts; i++) scores[i] = logits[i] - top;
    }
    SIMD for (int64_t i = 0; i < tokens * experts; i++) scores[i] = exponential(scores[i]);
    for (int64_t first = 0; first < tokens * experts; first += experts) {
        float sum = sum_of(scores + first, experts);
        for (int64_t i = first; i < first + experts; i++) scores[i] /= sum;
    }
}

static void sqrt_softplus(float *scores, const float *logits, int64_t count) {
    SIMD for (int64_t i = 0; i < count; i++) scores[i] = exponential(-fabsf(logits[i]));
    for (int64_t i = 0; i < count; i++) scores[i] = log1pf(scores[i]);
    SIMD for (int64_t i = 0; i < count; i++) {
        float softplus = scores[i] + (logits[i] < 0 ? 0 : logits[i]);
        scores[i] = sqrtf(softplus < LEAST_SOFTPLUS ? LEAST_SOFTPLUS : softplus);
    }
}

/* The `each` experts of the highest score plus bias, best first. A NaN is the highest, so that it reaches the loss. */
INLINE void choose(int64_t *chosen, const float *scores, const float *bias, int64_t experts, int64_t each) {
    float merits[experts];
    for (int64_t e = 0; e < experts; e++) merits[e] = isnan(scores[e]) ? INFINITY : scores[e] + bias[e];
    for (int64_t j = 0; j < each; j++) {
        int64_t best = 0;
        float top = merits[0];
        for (int64_t e = 1; e < experts; e++) {
            best = merits[e] > top ? e : best;
            top = merits[e] > top ? merits[e] : top;
        }
        chosen[j] = best;
        merits[best] = -INFINITY;
    }
}

INLINE float sum_of_chosen(const float *scores, const int64_t *chosen, int64_t each) {
    float sum = 0;
    for (int64_t j = 0; j < each; j++) sum += scores[chosen[j]];
    return sum + LEAST_SUM;
}

/* The experts' loads, averaged by one token's scores. */
INLINE float expected_load(const float *scores, const float *loads, int64_t experts) {
    float sum = 0;
    for (int64_t e = 0; e < experts; e++) sum += scores[e] * loads[e];
    return sum / sum_of(scores, experts);
}

/* `weights` and `chosen` are [tokens, each]. Without a `bias`, the experts come chosen. `loads` [experts] comes zeroed,
 * and gets each expert's share of the tokens. `imbalance` may be none. */
void route_forward(float *weights, int64_t *chosen, float *imbalance, float *scores, float *loads, const float *logits,
                   const float *bias, int64_t tokens, int64_t experts, int64_t each, int64_t scoring, float scale,
                   int64_t threads) {
    if (scoring == BY_SOFTMAX) softmax(scores, logits, tokens, experts);
    else if (scoring == BY_SQRT_SOFTPLUS) sqrt_softplus(scores, logits, tokens * experts);
    else {
        SIMD for (int64_t i = 0; i < tokens * experts; i++) scores[i] = sigmoid(logits[i]);
    }
    for (int64_t token = 0; token < tokens; token++, weights += each, chosen += each) {
        const float *own = scores + token * experts;
        if (bias) choose(chosen, own, bias, experts, each);
        float sum = sum_of_chosen(own, chosen, each);
        for (int64_t j = 0; j < each; j++) {
            weights[j] = scale * own[chosen[j]] / sum;
            loads[chosen[j]]++;
        }
    }
    for (int64_t e = 0; e < experts; e++) loads[e] /= tokens;
    if (!imbalance) return;
    double sum = 0;
    for (int64_t token = 0; token < tokens; token++) sum += expected_load(scores + token * experts, loads, experts);
    *imbalance = sum / tokens;
}

/* Takes the gradient d of the scores to that of the logits. */
static void scores_backward(float *d, const float *scores, const float *logits, int64_t tokens, int64_t experts,
                            int64_t scoring) {
    if (scoring == BY_SOFTMAX) {
        for (int64_t first = 0; first < tokens * experts; first += experts) {
            float along = 0;
            for (int64_t i = first; i < first + experts; i++) along += d[i] * scores[i];
            for (int64_t i = first; i < first + experts; i++) d[i] = (d[i] - along) * scores[i];
        }
    } else if (scoring == BY_SQRT_SOFTPLUS) {
        SIMD for (int64_t i = 0; i < tokens * experts; i++) {
            float slope = sigmoid(logits[i]) / (2 * scores[i]);
            d[i] *= scores[i] <= sqrtf(LEAST_SOFTPLUS) ? 0 : slope;
        }
    } else {
        SIMD for (int64_t i = 0; i < tokens * experts; i++) d[i] *= scores[i] * (1 - scores[i]);
    }
}

/* `d_logits` comes zeroed. */
void route_backward(float *d_logits, const float *d_weights, const float *d_imbalance, const float *weights,
                    const int64_t *chosen, const float *scores, const float *loads, const float *logits, int64_t tokens,
                    int64_t experts, int64_t each, int64_t scoring, float scale, int64_t threads) {
    for (int64_t token = 0; token < tokens; token++, d_weights += each, weights += each, chosen += each) {
        const float *own = scores + token * experts;
        float *d = d_logits + token * experts, sum = sum_of_chosen(own, chosen, each), along = 0;
        if (d_imbalance) {
            float expected = expected_load(own, loads, experts), pull = *d_imbalance / tokens / sum_of(own, experts);
            for (int64_t e = 0; e < experts; e++) d[e] = pull * (loads[e] - expected);
        }
        for (int64_t j = 0; j < each; j++) along += d_weights[j] * weights[j];
        for (int64_t j = 0; j < each; j++) d[chosen[j]] += (scale * d_weights[j] - along) / sum;
    }
    scores_backward(d_logits, scores, logits, tokens, experts, scoring);
}
