/* Runs a tape: the instructions that one token's step of a model was recorded as. decoding/layout.py writes them. */
#include "product.h"
#include "writing.h"

/* Each works on one row: `out`, and then the operands a, b and c. A stride of 0 repeats one value. */
#define FLOAT_MAPS(X)                                            \
    X(ADD, a + b)                                                \
    X(SUB, a - b)                                                \
    X(MUL, a * b)                                                \
    X(DIV, a / b)                                                \
    X(MAXIMUM, a < b ? b : a)                                    \
    X(MINIMUM, a > b ? b : a)                                    \
    X(LT, a < b)                                                 \
    X(LE, a <= b)                                                \
    X(EQ, a == b)                                                \
    X(NE, a != b)                                                \
    X(EXP, exponential(a))                                       \
    X(LOG, logf(a))                                              \
    X(LOG1P, log1pf(a))                                          \
    X(SQRT, sqrtf(a))                                            \
    X(SIN, sinf(a))                                              \
    X(COS, cosf(a))                                              \
    X(SIGMOID, sigmoid(a))                                       \
    X(SOFTPLUS, a > 20 ? a : log1pf(expf(a)))                    \
    X(SILU, activate(SILU, a).value)                             \
    X(GELU, activate(GELU, a).value)                             \
    X(GELU_NEW, activate(GELU_NEW, a).value)                     \
    X(TANH, activate(TANH, a).value)
#define INTEGER_MAPS(X)                                          \
    X(INTEGER_ADD, a + b)                                        \
    X(INTEGER_SUB, a - b)                                        \
    X(INTEGER_MUL, a * b)                                        \
    X(INTEGER_FLOOR_DIVIDE, (a - modulo(a, b)) / b)              \
    X(INTEGER_REMAINDER, modulo(a, b))                           \
    X(INTEGER_AND, a & b)                                        \
    X(INTEGER_XOR, a ^ b)                                        \
    X(INTEGER_SHIFT_RIGHT, a >> b)                               \
    X(INTEGER_MAXIMUM, a < b ? b : a)                            \
    X(INTEGER_MINIMUM, a > b ? b : a)                            \
    X(INTEGER_LT, a < b)                                         \
    X(INTEGER_LE, a <= b)                                        \
    X(INTEGER_EQ, a == b)                                        \
    X(INTEGER_NE, a != b)
/* These have a function each, below. */
#define OTHERS(X)                                                \
    X(COPY, copy)                                                \
    X(WHERE, where)                                              \
    X(GATHER, gather)                                            \
    X(SUM, sum)                                                  \
    X(SOFTMAX, softmax)                                          \
    X(UNIT_RMS, unit_rms)                                        \
    X(TOP_INDICES, top_indices)                                  \
    X(MATMUL, matmul)                                            \
    X(PICKED_LINEAR, picked_linear)                              \
    X(APPEND, append)                                            \
    X(ATTEND, attend)                                            \
    X(LATEST_FOLLOWERS, newest_followers)                        \
    X(FIRST_SEEN, first_seen)                                    \
    X(FOLLOWER_EVIDENCE, evidence)                               \
    X(FAVOUR_FOLLOWERS, favour)
#define INSTRUCTIONS(X) FLOAT_MAPS(X) INTEGER_MAPS(X) OTHERS(X) X(LINEAR, linear)

#define AS_CODE(name, work) DO_##name,
#define AS_TEXT(name, work) #name " "
enum { INSTRUCTIONS(AS_CODE) };
const char *instruction_names(void) { return INSTRUCTIONS(AS_TEXT); }

/* As in replay.py. */
enum { OUTER_AXES = 3, MOST_OPERANDS = 6, PANEL = 32 };
enum { FLOAT32, INT64, INT32, BOOL };
enum { CONSTANT, IN_LANE, IN_STATE };
/* A matrix is shared among threads from this many weights on. Below that, waking them costs more than it saves. */
enum { WEIGHTS_FOR_THREADS = 1 << 19 };
/* In floats. Weights and keys are asked for this far ahead, or a batch would first wait for them and then compute. */
enum { CACHE_LINE = 16, AHEAD = 1024 };

typedef struct {
    int64_t address; /* or the offset in each lane's memory, or in the one lane that a prompt is read into */
    int32_t home, type;
    int32_t strides[OUTER_AXES]; /* in bytes */
    int32_t step;                /* along a row, in elements */
} operand;

struct instruction {
    int32_t code, count;
    int32_t sizes[OUTER_AXES], width;
    int64_t numbers[3];
    double scalar;
    operand operands[MOST_OPERANDS];
};

/* One row of one instruction's work, in a lane whose token is at `position`. */
typedef struct {
    const instruction *in;
    void *at[MOST_OPERANDS];
    int64_t position;
    int out_of_range;
} row;

#define STEP(operand) ((int64_t)r->in->operands[operand].step)
#define TYPE(operand) (r->in->operands[operand].type)
#define EACH(j) for (int64_t j = 0, width = r->in->width; j < width; j++)

INLINE int64_t modulo(int64_t a, int64_t b) { /* with the divisor's sign, as in Python */
    int64_t rest = a % b;
    return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}

#define MAP_LOOP(type, work, out_step, a_step, b_step)                                     \
    EACH(j) {                                                                              \
        type a = ((type *)first)[j * (a_step)], b = ((type *)second)[j * (b_step)];        \
        (void)b;                                                                           \
        ((type *)out)[j * (out_step)] = (work);                                            \
    }
/* The usual strides have loops of their own, which become vector code. */
#define FLOAT_MAP(name, work)                                                              \
    static void map_##name(row *r) {                                                       \
        float *restrict out = r->at[0], *first = r->at[1], *second = r->at[r->in->count - 1]; \
        int64_t a_step = STEP(1), b_step = STEP(r->in->count - 1);                         \
        if (STEP(0) == 1 && a_step == 1 && b_step == 1) MAP_LOOP(float, work, 1, 1, 1)     \
        else if (STEP(0) == 1 && a_step == 1 && b_step == 0) MAP_LOOP(float, work, 1, 1, 0) \
        else if (STEP(0) == 1 && a_step == 0 && b_step == 1) MAP_LOOP(float, work, 1, 0, 1) \
        else MAP_LOOP(float, work, STEP(0), a_step, b_step)                                \
    }
#define INTEGER_MAP(name, work)                                                            \
    static void map_##name(row *r) {                                                       \
        int64_t *restrict out = r->at[0], *first = r->at[1], *second = r->at[2];           \
        MAP_LOOP(int64_t, work, STEP(0), STEP(1), STEP(2))                                 \
    }
FLOAT_MAPS(FLOAT_MAP)
INTEGER_MAPS(INTEGER_MAP)

#define STORE(value)                                                                       \
    (to_type == FLOAT32 ? (void)(((float *)to)[i] = value)                                 \
     : to_type == INT64 ? (void)(((int64_t *)to)[i] = value)                               \
     : to_type == INT32 ? (void)(((int32_t *)to)[i] = value)                               \
                        : (void)(((uint8_t *)to)[i] = value != 0))

/* to[i] = from[j], whatever their types. */
INLINE void move(void *to, int to_type, int64_t i, const void *from, int from_type, int64_t j) {
    if (from_type == FLOAT32) STORE(((const float *)from)[j]);
    else if (from_type == INT64) STORE(((const int64_t *)from)[j]);
    else if (from_type == INT32) STORE(((const int32_t *)from)[j]);
    else STORE(((const uint8_t *)from)[j]);
}

/* One copy of a loop for each type, so that no loop has to ask. */
#define WITH_TYPE(type, loop, ...)                   \
    (type == FLOAT32 ? loop(FLOAT32, __VA_ARGS__)    \
     : type == INT64 ? loop(INT64, __VA_ARGS__)      \
     : type == INT32 ? loop(INT32, __VA_ARGS__)      \
                     : loop(BOOL, __VA_ARGS__))

INLINE void copy_between(int from_type, int to_type, row *r) {
    void *to = r->at[0], *from = r->at[1];
    int64_t to_step = STEP(0), from_step = STEP(1);
    if (to_step == 1 && from_step == 1) EACH(j) move(to, to_type, j, from, from_type, j);
    else EACH(j) move(to, to_type, j * to_step, from, from_type, j * from_step);
}

INLINE void copy_to(int to_type, row *r) { WITH_TYPE(TYPE(1), copy_between, to_type, r); }

static void copy(row *r) { WITH_TYPE(TYPE(0), copy_to, r); }

INLINE void where_of(int type, row *r) {
    void *out = r->at[0], *a = r->at[2], *b = r->at[3];
    const uint8_t *conditions = r->at[1];
    int64_t out_step = STEP(0), condition_step = STEP(1), a_step = STEP(2), b_step = STEP(3);
    EACH(j) {
        if (conditions[j * condition_step]) move(out, type, j * out_step, a, type, j * a_step);
        else move(out, type, j * out_step, b, type, j * b_step);
    }
}

/* out = condition ? a : b, which have the type of out. */
static void where(row *r) { WITH_TYPE(TYPE(0), where_of, r); }

INLINE void gather_of(int type, row *r) {
    void *out = r->at[0], *source = r->at[1];
    const int64_t *indices = r->at[2];
    int64_t places = r->in->numbers[0], stride = r->in->numbers[1];
    int64_t out_step = STEP(0), source_step = STEP(1), index_step = STEP(2);
    EACH(j) {
        int64_t index = indices[j * index_step];
        if (index < 0) index += places;
        if (index < 0 || index >= places) r->out_of_range = 1;
        else move(out, type, j * out_step, source, type, j * source_step + index * stride);
    }
}

/* out = source[index], along an axis with so many places and this stride. */
static void gather(row *r) { WITH_TYPE(TYPE(0), gather_of, r); }

/* out = the sum of x along one more axis, with so many terms and this stride. */
static void sum(row *r) {
    int64_t terms = r->in->numbers[0], stride = r->in->numbers[1];
    EACH(j) {
        if (TYPE(0) == FLOAT32) {
            float total = 0, *x = (float *)r->at[1] + j * STEP(1);
            for (int64_t k = 0; k < terms; k++) total += x[k * stride];
            ((float *)r->at[0])[j * STEP(0)] = total;
        } else {
            int64_t total = 0, *x = (int64_t *)r->at[1] + j * STEP(1);
            for (int64_t k = 0; k < terms; k++) total += x[k * stride];
            ((int64_t *)r->at[0])[j * STEP(0)] = total;
        }
    }
}

/* Turns scores into weights, and returns the sum by which these are still to be divided. */
INLINE float exponentiate(float *out, const float *scores, int64_t count) {
    float top = largest(scores, count), total = 0;
    SIMD_SUM(total) for (int64_t j = 0; j < count; j++) total += out[j] = exponential(scores[j] - top);
    return total;
}

/* From here on, a row's elements lie side by side unless it says otherwise. */
static void softmax(row *r) {
    float *out = r->at[0], scale = 1 / exponentiate(out, r->at[1], r->in->width);
    EACH(j) out[j] *= scale;
}

static void unit_rms(row *r) {
    float *restrict out = r->at[0], *x = r->at[1], squares = 0;
    int64_t count = r->in->width;
    SIMD_SUM(squares) for (int64_t j = 0; j < count; j++) squares += x[j] * x[j];
    float scale = 1 / sqrtf(squares / count + (float)r->in->scalar);
    EACH(j) out[j] = x[j] * scale;
}

/* The places of the largest of so many values, largest first. */
static void top_indices(row *r) {
    int64_t *best = r->at[0], wanted = r->in->width;
    const float *x = r->at[1];
    for (int64_t j = 0; j < r->in->numbers[0]; j++) {
        int64_t place = least(j, wanted);
        for (; place > 0 && x[best[place - 1]] < x[j]; place--)
            if (place < wanted) best[place] = best[place - 1];
        if (place < wanted) best[place] = j;
    }
}

/* out [width] = a [depth] b [depth, width], with any strides. */
static void matmul(row *r) {
    float *restrict out = r->at[0], *a = r->at[1], *b = r->at[2];
    int64_t depth = r->in->numbers[0], a_step = r->in->numbers[1], b_down = r->in->numbers[2], b_across = STEP(2);
    if (a_step == 1 && b_down == 1) {
        EACH(j) {
            float total = 0;
            SIMD_SUM(total) for (int64_t k = 0; k < depth; k++) total += a[k] * b[j * b_across + k];
            out[j] = total;
        }
        return;
    }
    EACH(j) out[j] = 0;
    for (int64_t k = 0; k < depth; k++) EACH(j) out[j] += a[k * a_step] * b[k * b_down + j * b_across];
}

/* sums [rows, PANEL] = x [rows, depth] panel [depth, PANEL]. No row's result depends on the number of rows. */
INLINE void panel_tile(int rows, float *sums, const float *x, const float *panel, int64_t depth) {
    for (int column = 0; column < PANEL; column += 2 * LANES) {
        vector own[TALL][2] = {0};
        for (int64_t p = 0; p < depth; p++) {
            const float *weights = panel + p * PANEL + column;
            for (int j = 0; j < 2 * LANES; j += CACHE_LINE) __builtin_prefetch(weights + j + AHEAD);
            for (int i = 0; i < rows; i++)
                for (int j = 0; j < 2; j++) own[i][j] += x[i * depth + p] * ((const vector *)weights)[j];
        }
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < 2; j++) ((vector *)(sums + i * PANEL + column))[j] = own[i][j];
    }
}

/* Some columns of the product of x [rows, depth] and a matrix that is packed as [panels, depth, PANEL]. */
static void panel_product(float **outs, const float *x, const float *matrix, int64_t first, int64_t rows,
                          int64_t columns, int64_t depth) {
    float sums[TALL * PANEL];
    for (int64_t i = 0, tall; i < rows; i += tall) {
        tall = rows - i <= TALL ? rows - i : least(TALL, (rows - i + 1) / 2); /* a last tile of one row would be slow */
#define TILE(size) \
    if (size <= TALL && tall == size) panel_tile(size, sums, x + i * depth, matrix + first * depth, depth);
        TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) TILE(7) TILE(8)
        for (int64_t own = 0; own < tall; own++) {
            if (first + PANEL <= columns) memcpy(outs[i + own] + first, sums + own * PANEL, sizeof(float) * PANEL);
            else memcpy(outs[i + own] + first, sums + own * PANEL, sizeof(float) * (columns - first));
        }
    }
}

/* out = x times the one of several packed matrices that an index picks. */
static void picked_linear(row *r) {
    int64_t depth = r->in->numbers[0], picked = *(int64_t *)r->at[3], columns = r->in->width;
    if (picked < 0 || picked >= r->in->numbers[1]) {
        r->out_of_range = 1;
        return;
    }
    float *out = r->at[0], *matrix = (float *)r->at[2] + picked * blocks_of(PANEL, columns) * PANEL * depth;
    for (int64_t first = 0; first < columns; first += PANEL)
        panel_product(&out, r->at[1], matrix, first, 1, columns, depth);
}

/* cache[position] = new, where a cache's entries are so many bytes apart. */
static void append(row *r) {
    row entry = *r;
    entry.at[0] = (char *)r->at[0] + r->position * r->in->numbers[0];
    copy(&entry);
}

/* Some vectors of the sum of values [count, pitch] times their weights. Several sums in turn hide each one's delay. */
INLINE void mix_values(int vectors, float *mixed, const float *weights, const float *values, int64_t count,
                       int64_t pitch) {
    enum { SUMS = 4 };
    vector sums[SUMS][2] = {0};
    int64_t key = 0;
    for (; key + SUMS <= count; key += SUMS)
        for (int i = 0; i < SUMS; i++)
            for (int j = 0; j < vectors; j++)
                sums[i][j] += weights[key + i] * ((const vector *)(values + (key + i) * pitch))[j];
    for (; key < count; key++)
        for (int j = 0; j < vectors; j++) sums[0][j] += weights[key] * ((const vector *)(values + key * pitch))[j];
    for (int j = 0; j < vectors; j++) ((vector *)mixed)[j] = (sums[0][j] + sums[1][j]) + (sums[2][j] + sums[3][j]);
}

/* One head's attention. The caches' entries are padded to whole vectors with zeros. */
INLINE void attend_with_pitch(row *r, int64_t pitch) {
    int64_t window = r->in->numbers[0], channels = r->in->numbers[1];
    int64_t first = window ? greatest(0, r->position + 1 - window) : 0, count = r->position + 1 - first;
    const float *keys = (float *)r->at[2] + first * pitch, *values = (float *)r->at[3] + first * pitch;
    float slope = *(float *)r->at[4], *scores = r->at[5], query[pitch], mixed[pitch];
    for (int64_t j = 0; j < pitch; j++) query[j] = j < channels ? ((float *)r->at[1])[j] * (float)r->in->scalar : 0;

    for (int64_t key = 0; key < count; key += LANES) {
        vector terms[LANES] = {0};
        for (int64_t j = 0; j < pitch; j += LANES) /* a cache has room for a last whole vector of keys */
            for (int i = 0; i < LANES; i++) {
                const float *part = keys + (key + i) * pitch + j;
                if (j % CACHE_LINE == 0) __builtin_prefetch(part + AHEAD);
                terms[i] += *(vector *)(query + j) * *(const vector *)part;
            }
        sum_each(scores + key, terms, LANES);
    }
    if (slope != 0)
        for (int32_t key = 0; key < count; key++) scores[key] -= slope * (int32_t)(count - 1 - key);
    float scale = 1 / exponentiate(scores, scores, count);
    int64_t j = 0;
    for (; j + 2 * LANES <= pitch; j += 2 * LANES) mix_values(2, mixed + j, scores, values + j, count, pitch);
    if (j < pitch) mix_values(1, mixed + j, scores, values + j, count, pitch);
    EACH(j) ((float *)r->at[0])[j] = mixed[j] * scale;
}

/* The usual sizes of head have loops of their own. */
static void attend(row *r) {
    int64_t pitch = r->in->numbers[2];
    if (pitch == 32) attend_with_pitch(r, 32);
    else if (pitch == 64) attend_with_pitch(r, 64);
    else attend_with_pitch(r, pitch);
}

/* The rest is recall's. The followers of one order's latest suffix, from caches of hashes and of ids. */
static void newest_followers(row *r) {
    int64_t *followers = r->at[0], *hashes = r->at[1], *ids = r->at[2], orders = r->in->numbers[0], found = 0;
    int64_t suffix = hashes[r->position * orders];
    for (int64_t t = r->position - 1; t >= 0 && found < r->in->width; t--)
        if (hashes[t * orders] == suffix) followers[found++] = ids[t + 1];
    while (found < r->in->width) followers[found++] = -1;
}

static void first_seen(row *r) {
    int64_t *first = r->at[0], *ids = r->at[1];
    EACH(token) first[token] = 1;
    for (int64_t t = 0; t <= r->position; t++) {
        if (ids[t] < 0 || ids[t] >= r->in->width) r->out_of_range = 1;
        else first[ids[t]] = 0;
    }
}

void follower_evidence(float *, const int64_t *, const int64_t *, int64_t, int64_t, int64_t, int64_t);
void favour_forward(float *, float *, const float *, const float *, const int64_t *, const int64_t *, const int32_t *,
                    int64_t, int64_t, int64_t, int64_t, int64_t, int64_t);

static void evidence(row *r) {
    memset(r->at[0], 0, sizeof(float) * r->in->width);
    follower_evidence(r->at[0], r->at[1], r->at[2], 1, r->in->numbers[0], r->in->width / 2, 1);
}

static void favour(row *r) {
    int64_t count = r->in->numbers[0], *followers = r->at[3];
    for (int64_t f = 0; f < count; f++) r->out_of_range |= followers[f] >= r->in->width;
    if (r->out_of_range) return;
    float unmixed[count];
    favour_forward(r->at[0], unmixed, r->at[1], r->at[2], followers, r->at[4], r->at[5], 1, 1, r->in->width, count,
                   r->in->numbers[1], 1);
}

INLINE char *place_of(const operand *own, char *lane, char *state) {
    return own->home == CONSTANT ? (char *)own->address : (own->home == IN_LANE ? lane : state) + own->address;
}

/* out [rows, width] = x [rows, depth] times a packed matrix, for all lanes at once: the weights are read only once. */
static void linear(const instruction *in, char *const *lanes, int64_t n_lanes, char *state, int64_t threads) {
    int64_t rows = in->sizes[OUTER_AXES - 1], depth = in->numbers[0], columns = in->width;
    const operand *out = in->operands, *x = out + 1;
    const float *matrix = (float *)in->operands[2].address;
    float *outs[n_lanes * rows], *inputs = malloc(sizeof(float) * n_lanes * rows * depth);
    if (!inputs) abort();
    for (int64_t i = 0; i < n_lanes * rows; i++) {
        outs[i] = (float *)(place_of(out, lanes[i / rows], state) + i % rows * out->strides[OUTER_AXES - 1]);
        char *own = place_of(x, lanes[i / rows], state) + i % rows * x->strides[OUTER_AXES - 1];
        memcpy(inputs + i * depth, own, sizeof(float) * depth);
    }
    if (threads > 1 && depth * columns >= WEIGHTS_FOR_THREADS) {
        PARALLEL_ROWS for (int64_t first = 0; first < columns; first += PANEL)
            panel_product(outs, inputs, matrix, first, n_lanes * rows, columns, depth);
    } else {
        for (int64_t first = 0; first < columns; first += PANEL)
            panel_product(outs, inputs, matrix, first, n_lanes * rows, columns, depth);
    }
    free(inputs);
}

#define AS_MAP(name, work) map_##name,
#define AS_FUNCTION(name, work) work,
static void (*const ROW_FUNCTIONS[])(row *) = {FLOAT_MAPS(AS_MAP) INTEGER_MAPS(AS_MAP) OTHERS(AS_FUNCTION)};

static int each_row(const instruction *in, char *lane, char *state) {
    row r = {.in = in, .position = *position_in(lane)};
    for (int64_t i = 0; i < in->sizes[0]; i++)
        for (int64_t j = 0; j < in->sizes[1]; j++)
            for (int64_t k = 0; k < in->sizes[2]; k++) {
                for (int index = 0; index < in->count; index++) {
                    const operand *own = in->operands + index;
                    int64_t offset = i * own->strides[0] + j * own->strides[1] + k * own->strides[2];
                    r.at[index] = place_of(own, lane, state) + offset;
                }
                ROW_FUNCTIONS[in->code](&r);
            }
    return r.out_of_range;
}

static int run(const instruction *tape, int64_t length, char *const *lanes, int64_t n_lanes, char *state,
               int64_t threads) {
    int out_of_range = 0;
    for (const instruction *in = tape; in < tape + length; in++) {
        if (in->code == DO_LINEAR) linear(in, lanes, n_lanes, state, threads);
        else
            for (int64_t lane = 0; lane < n_lanes; lane++) out_of_range |= each_row(in, lanes[lane], state);
    }
    return out_of_range;
}

int replay(const instruction *tape, int64_t length, char *const *lanes, int64_t n_lanes, int64_t threads) {
    return run(tape, length, lanes, n_lanes, NULL, threads);
}

/* Reads some tokens into the lane `state`, side by side. Each has a small lane of its own, for all but the state.
   The tape's stretches end at `ends`. Every second one carries something from token to token, so the tokens take it
   in turn. Returns whether any index was out of range. */
int replay_prompt(const instruction *tape, const int64_t *ends, int64_t n_stretches, int64_t lane_size,
                  int64_t token_index, char *state, const int64_t *ids, int64_t count, int64_t threads) {
    enum { AT_ONCE = 32 };
    char *lanes[AT_ONCE], *room = (char *)scratch(least(AT_ONCE, count) * lane_size / sizeof(float));
    int out_of_range = 0;
    for (int64_t first = 0; first < count; first += AT_ONCE) {
        int64_t n_lanes = least(AT_ONCE, count - first);
        for (int64_t i = 0; i < n_lanes; i++) {
            lanes[i] = room + i * lane_size;
            *position_in(lanes[i]) = *position_in(state) + i;
            *token_in(lanes[i], token_index) = ids[first + i];
        }
        *position_in(state) += n_lanes;
        for (int64_t stretch = 0, start = 0; stretch < n_stretches; start = ends[stretch++]) {
            int64_t together = stretch % 2 ? 1 : n_lanes;
            for (int64_t i = 0; i < n_lanes; i += together)
                out_of_range |= run(tape + start, ends[stretch] - start, lanes + i, together, state, threads);
        }
    }
    free(room);
    return out_of_range;
}
