/* Writes several texts side by side, by replaying a tape and drawing from its logits in turn, without Python's lock. */
#include <stdint.h>
#include <time.h>

int replay(const void *tape, int64_t length, char *const *lanes, int64_t n_lanes, int64_t threads);
int append_token(void *sampler);

/* As in writing.py. The ids that a lane has yet to read begin at `next_id`, and its sampler appends to them. */
typedef struct {
    char *lane;
    void *sampler;
    const int64_t *next_id;
    int64_t unread;
} text;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

/* Takes steps until the time is up, a text ends, or another thread sets `interrupted`, but at least one.
   Returns how many, or -1 if an index was out of range. A lane's memory begins with its position. */
int64_t write_texts(const void *tape, int64_t length, int64_t token_index, text *texts, int64_t count,
                    int64_t most_steps, double seconds, const int *interrupted, int64_t threads) {
    char *lanes[count];
    for (int64_t i = 0; i < count; i++) lanes[i] = texts[i].lane;
    double deadline = now() + seconds;
    int64_t steps = 0;
    int all_go_on = 1;
    do {
        for (int64_t i = 0; i < count; i++) ((int64_t *)lanes[i])[token_index] = *texts[i].next_id++;
        if (replay(tape, length, lanes, count, threads)) return -1;
        for (int64_t i = 0; i < count; i++) {
            ++*(int64_t *)lanes[i];
            if (texts[i].unread > 1) texts[i].unread--;
            else all_go_on &= append_token(texts[i].sampler);
        }
    } while (++steps < most_steps && all_go_on && !__atomic_load_n(interrupted, __ATOMIC_RELAXED) && now() < deadline);
    return steps;
}
