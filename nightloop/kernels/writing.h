/* What the loop of writing.c needs of replay.c and sampling.c. */
#pragma once
#include <stdint.h>

typedef struct instruction instruction;
typedef struct sampler sampler;

/* A lane's memory begins with its position. Its unread token is at an index that the tape's layout gives. */
static inline int64_t *position_in(char *lane) { return (int64_t *)lane; }
static inline int64_t *token_in(char *lane, int64_t token_index) { return (int64_t *)lane + token_index; }

/* Runs a tape on some lanes, and leaves their positions as they are. Returns whether any index was out of range. */
int replay(const instruction *tape, int64_t length, char *const *lanes, int64_t n_lanes, int64_t threads);

/* Appends a token to a sampler's ids, unless they have ended. Returns it, or NO_MORE if no other may follow. */
enum { NO_MORE = -1 };
int64_t append_token(sampler *s);
