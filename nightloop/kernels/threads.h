/* For loops that take microseconds. OpenMP makes a system call for each parallel region, even with one thread. */
#pragma once
#include "scalar.h"

/* Runs the statement once for each `thread` in [0, threads). */
#define ON_EACH_THREAD(...)                                                          \
    if (threads == 1) {                                                              \
        int64_t thread = 0;                                                          \
        __VA_ARGS__;                                                                 \
    } else PARALLEL for (int64_t thread = 0; thread < threads; thread++) __VA_ARGS__
