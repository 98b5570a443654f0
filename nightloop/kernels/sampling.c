/* Draws the next token. training/decoding/sampling.py says what is computed, and has the plain version. */
#include "scalar.h"
#include "writing.h"

/* The default top-k leaves fewer contenders than this. */
enum { FEW = 80 };

typedef struct {
    float score;
    int32_t token;
} candidate;

/* As in training/decoding/sampling.py: two states of the transitions, and what is drawn in place of a token. */
enum { FORBIDDEN, END };
enum { NOT_FINITE = -1 };

/* As `Rules` in sampling.py. `scores`, `copied` and `heap` are room for one entry for each token. */
struct sampler {
    double temperature, top_p, repetition_penalty, copy_cost;
    int64_t top_k, vocab_size, context, prompt_tokens, longest_copy, max_tokens, count, state;
    const float *logits;
    const double *uniforms;
    const uint8_t *transitions;
    int64_t *ids;
    float *scores;
    uint8_t *copied;
    candidate *heap;
};

/* Sets the scores to the logits, less the penalties for repeating a token and for carrying on a copy. */
static void penalise(const sampler *s) {
    const float *logits = s->logits;
    memcpy(s->scores, logits, sizeof(float) * s->vocab_size);
    int64_t count = s->count, oldest = greatest(0, count - s->context);
    float penalty = s->repetition_penalty, factors[2] = {penalty, 1 / penalty};
    for (int64_t t = oldest; t < count; t++) s->scores[s->ids[t]] = logits[s->ids[t]] * factors[logits[s->ids[t]] > 0];
    if (s->copy_cost == 0) return;

    oldest = greatest(oldest, s->prompt_tokens);
    memset(s->copied, 0, s->vocab_size);
    for (int64_t t = oldest + 1; t < count; t++) {
        int64_t length = 0, most = least(s->longest_copy, t - oldest), token = s->ids[t];
        while (length < most && s->ids[t - 1 - length] == s->ids[count - 1 - length]) length++;
        if (length <= s->copied[token]) continue;
        s->scores[token] -= s->copy_cost * (length - s->copied[token]);
        s->copied[token] = length;
    }
}

/* A score that at least top_k tokens reach: the least of the best scores of so many groups. */
static float lowest_contender(const sampler *s) {
    int64_t groups = 2 * s->top_k;
    if (groups > least(512, s->vocab_size)) return -INFINITY;
    float best[groups], bound = -INFINITY;
    for (int64_t g = 0; g < groups; g++) best[g] = s->scores[g];
    for (int64_t first = groups; first < s->vocab_size; first += groups) {
        const float *scores = s->scores + first;
        int64_t size = least(groups, s->vocab_size - first);
        SIMD for (int64_t g = 0; g < size; g++) best[g] = scores[g] > best[g] ? scores[g] : best[g];
    }
    for (int64_t g = 0; g < groups; g++) {
        int32_t as_good = 0;
        SIMD_SUM(as_good) for (int64_t other = 0; other < groups; other++) as_good += best[other] >= best[g];
        bound = as_good >= s->top_k && best[g] > bound ? best[g] : bound;
    }
    return bound;
}

static void sift_down(candidate *heap, int64_t size, int64_t place) {
    candidate moving = heap[place];
    for (int64_t child; (child = 2 * place + 1) < size; place = child) {
        if (child + 1 < size) child += heap[child + 1].score > heap[child].score;
        if (heap[child].score <= moving.score) break;
        heap[place] = heap[child];
    }
    heap[place] = moving;
}

/* Moves the best of a heap to just behind its end. */
static void pop(candidate *heap, int64_t size) {
    candidate best = heap[0];
    heap[0] = heap[size - 1];
    sift_down(heap, size - 1, 0);
    heap[size - 1] = best;
}

/* Sorts a few candidates, best last. Counting each one's betters is vector code, with no branch to mispredict. */
static void sort_few(candidate *few, int32_t size) {
    float scores[FEW];
    int32_t tokens[FEW];
    for (int32_t i = 0; i < FEW; i++) {
        scores[i] = i < size ? few[i].score : -INFINITY;
        tokens[i] = i < size ? few[i].token : INT32_MAX;
    }
    for (int32_t i = 0; i < size; i++) {
        int32_t betters = 0;
        SIMD_SUM(betters) for (int32_t j = 0; j < FEW; j++)
            betters += (scores[j] > scores[i]) | ((scores[j] == scores[i]) & (tokens[j] < tokens[i]));
        few[size - 1 - betters] = (candidate){scores[i], tokens[i]};
    }
}

/* A token's probability, as a share of the best one's. */
INLINE float weight_of(const sampler *s, float score, float top) { return exponential((score - top) / s->temperature); }

/* The token that follows the ids, for a uniform number in [0, 1). */
static int64_t choose(const sampler *s, const uint8_t *next_states, double uniform) {
    float *scores = s->scores;
    int64_t vocab_size = s->vocab_size, size = 0;
    int32_t broken = 0;
    penalise(s);
    SIMD_SUM(broken) for (int64_t v = 0; v < vocab_size; v++) {
        float score = scores[v];
        broken += !(score < INFINITY);
        scores[v] = next_states[v] != FORBIDDEN ? score : -INFINITY;
    }
    float top = largest(scores, vocab_size), bound = lowest_contender(s);
    if (broken || top == -INFINITY) return NOT_FINITE;
    for (int64_t v = 0; v < vocab_size; v++) {
        s->heap[size] = (candidate){scores[v], v};
        size += scores[v] >= bound;
    }

    /* The ranking grows backwards from the heap's end. Without a top-k, it is needed only as far as top-p reaches. */
    candidate *first = s->heap + size - 1;
    int64_t ranked = 0, kept = 0, most = least(s->top_k, size);
    if (size <= FEW) {
        sort_few(s->heap, size);
        ranked = size;
    } else {
        for (int64_t place = size / 2 - 1; place >= 0; place--) sift_down(s->heap, size, place);
    }
    if (most < size) {
        for (; ranked < most; ranked++) pop(s->heap, size - ranked);
    }
    double total = 0, reached = 0;
    for (int64_t rank = 0; rank < most; rank++) total += weight_of(s, first[-rank].score, top);
    do {
        if (kept == ranked) pop(s->heap, size - ranked++);
        reached += weight_of(s, first[-kept].score, top);
    } while (++kept < most && reached < s->top_p * total && first[1 - kept].score > -INFINITY);

    double passed = 0;
    for (int64_t rank = 0; rank < kept; rank++) {
        passed += weight_of(s, first[-rank].score, top);
        if (passed > uniform * reached) return first[-rank].token;
    }
    return first->token;
}

int64_t append_token(sampler *s) {
    if (s->state == END) return NO_MORE;
    int64_t drawn = s->count - s->prompt_tokens;
    const uint8_t *next_states = s->transitions + s->state * s->vocab_size;
    int64_t token = choose(s, next_states, s->uniforms[drawn]);
    s->ids[s->count++] = token;
    int is_last = token == NOT_FINITE || drawn + 1 == s->max_tokens;
    s->state = is_last ? END : next_states[token];
    return s->state == END ? NO_MORE : token;
}
