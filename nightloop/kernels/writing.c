/* Writes several texts side by side, by replaying a tape and drawing from its logits in turn, without Python's lock. */
#include <stdint.h>
#include <time.h>

int replay(const void *tape, int64_t length, char *const *lanes, int64_t n_lanes, int64_t threads);
int64_t append_token(void *sampler);

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

/* Takes steps until the time is up, a text ends, or another thread sets `interrupted`, but at least one.
   Returns how many, or -1 if an index was out of range. A lane holds its position first, and its unread token. */
int64_t write_tokens(const void *tape, int64_t length, int64_t token_index, char *const *lanes, void *const *samplers,
                     int64_t count, int64_t most_steps, double seconds, const int *interrupted, int64_t threads) {
    double deadline = now() + seconds;
    int64_t steps = 0;
    int has_ended = 0;
    do {
        if (replay(tape, length, lanes, count, threads)) return -1;
        for (int64_t i = 0; i < count; i++) {
            int64_t *integers = (int64_t *)lanes[i];
            integers[0]++;
            integers[token_index] = append_token(samplers[i]);
            has_ended |= integers[token_index] < 0;
        }
    } while (++steps < most_steps && !has_ended && !__atomic_load_n(interrupted, __ATOMIC_RELAXED) && now() < deadline);
    return steps;
}
