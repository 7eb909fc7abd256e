#pragma once

#include "kernels.h"

typedef void (*Task)(void *context, int index, int thread);

/* Calls `task` for each index below `count`, on the pool's threads, and waits for them all. */
void pool_run(Pool *pool, Task task, void *context, int count);
int pool_size(const Pool *pool);

/* Points each of `buffers` at so many bytes, which last until the next call. */
bool pool_allocate(Pool *pool, int count, void **const buffers[], const size_t sizes[]);
