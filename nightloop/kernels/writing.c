/* Writes several texts side by side, by replaying a tape and drawing from its logits in turn, without Python's lock. */
#include "writing.h"

#include <time.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

/* Takes steps until the time is up, a text ends, or another thread sets `interrupted`, but at least one.
   Returns how many, or -1 if an index was out of range. */
int64_t write_tokens(const instruction *tape, int64_t length, int64_t token_index, char *const *lanes,
                     sampler *const *samplers, int64_t count, int64_t most_steps, double seconds,
                     const int *interrupted, int64_t threads) {
    double deadline = now() + seconds;
    for (int64_t steps = 1;; steps++) {
        if (replay(tape, length, lanes, count, threads)) return -1;
        int has_ended = 0;
        for (int64_t i = 0; i < count; i++) {
            int64_t token = append_token(samplers[i]);
            *position_in(lanes[i]) += 1;
            *token_in(lanes[i], token_index) = token;
            has_ended |= token == NO_MORE;
        }
        int is_interrupted = __atomic_load_n(interrupted, __ATOMIC_RELAXED);
        if (has_ended || steps >= most_steps || is_interrupted || now() >= deadline) return steps;
    }
}
