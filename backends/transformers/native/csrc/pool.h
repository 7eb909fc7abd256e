#pragma once

#include "library.h"

typedef void (*Task)(void *context, int index, int thread);

/* Calls `task` for each index below `count`, on the pool's threads, and waits for them all. */
void pool_run(Pool *pool, Task task, void *context, int count);
int pool_size(const Pool *pool);

/* Memory that lasts until the next call, or null if there is not so much. */
void *pool_scratch(Pool *pool, size_t size);

/* From now on, adds the time, the tasks and the barriers to `cost`, or to nothing if it is null. */
void pool_charge(Pool *pool, Cost *cost);
