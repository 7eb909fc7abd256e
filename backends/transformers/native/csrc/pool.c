/* A thread pool that shares its cores politely.
 *
 * Each thread owns a contiguous range of a job's tasks, so that it streams through the weights, and
 * steals from the far end of the others' when it is done. The caller waits for tasks, never for
 * threads: a worker that the system has descheduled delays nobody unless it holds a task. Waiting
 * spins for a moment, since jobs follow each other within microseconds, and then sleeps.
 */
#include "pool.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "simd.h"

enum { CACHE_LINE = 128, SPIN_NANOSECONDS = 150000 };

/* A number that threads can wait for. */
typedef struct {
    _Alignas(CACHE_LINE) atomic_uint value;
    atomic_int num_sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} Counter;

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t range; /* Its unclaimed tasks: begin << 32 | end. */
    Pool *pool;
    pthread_t thread;
} Worker;

struct Pool {
    Counter jobs_started, jobs_finished;
    _Alignas(CACHE_LINE) atomic_int num_unfinished;
    Task task;
    void *context;
    Fork fork;
    atomic_int num_forked;
    atomic_bool is_closing;
    int size;
    char *scratch;
    size_t scratch_size;
    Cost *cost;
    Worker workers[]; /* The first is the caller. */
};

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void advance(Counter *counter) {
    counter->value++;
    if (!counter->num_sleepers) return;
    pthread_mutex_lock(&counter->mutex);
    pthread_mutex_unlock(&counter->mutex);
    pthread_cond_broadcast(&counter->changed);
}

static unsigned wait_for_change(Counter *counter, unsigned seen) {
    for (int64_t deadline = now() + SPIN_NANOSECONDS; now() < deadline;)
        for (int i = 0; i < 16; i++, relax())
            if (counter->value != seen) return counter->value;
    pthread_mutex_lock(&counter->mutex);
    counter->num_sleepers++;
    while (counter->value == seen) pthread_cond_wait(&counter->changed, &counter->mutex);
    counter->num_sleepers--;
    pthread_mutex_unlock(&counter->mutex);
    return counter->value;
}

/* Takes a worker's first task, or as a thief its last. Returns whether there was one. */
static bool claim(Worker *owner, bool is_thief, int *index) {
    uint64_t range = owner->range;
    for (;;) {
        uint32_t begin = range >> 32, end = (uint32_t)range;
        if (begin == end) return false;
        *index = is_thief ? end - 1 : begin;
        uint64_t rest = is_thief ? range - 1 : range + (1ULL << 32);
        if (atomic_compare_exchange_weak(&owner->range, &range, rest)) return true;
    }
}

/* The job is read only after a claim, which keeps the caller from moving on to the next one. */
static void work(Pool *pool, int thread) {
    int num_done = 0, index;
    for (int offset = 0; offset < pool->size; offset++)
        for (Worker *owner = &pool->workers[(thread + offset) % pool->size];
             claim(owner, offset > 0, &index); num_done++)
            pool->task(pool->context, index, thread);
    if (num_done && (pool->num_unfinished -= num_done) == 0) advance(&pool->jobs_finished);
}

static void work_forked(void *data) {
    Pool *pool = data;
    work(pool, pool->num_forked++);
}

static void *work_until_closed(void *data) {
    Worker *self = data;
    Pool *pool = self->pool;
    for (unsigned seen = 0;;) {
        seen = wait_for_change(&pool->jobs_started, seen);
        if (pool->is_closing) return NULL;
        work(pool, self - pool->workers);
    }
}

void pool_run(Pool *pool, Task task, void *context, int count) {
    if (pool->cost) pool->cost->num_tasks += count, pool->cost->num_barriers += count > 1;
    if (count <= 1 || pool->size == 1) {
        for (int index = 0; index < count; index++) task(context, index, 0);
        return;
    }
    unsigned num_finished = pool->jobs_finished.value;
    pool->task = task;
    pool->context = context;
    pool->num_unfinished = count;
    for (uint64_t i = 0, size = pool->size; i < size; i++)
        pool->workers[i].range = CEIL_DIV(count * i, size) << 32 | CEIL_DIV(count * (i + 1), size);
    if (pool->fork) {
        pool->num_forked = 0;
        pool->fork(work_forked, pool, pool->size, 0);
        return;
    }
    advance(&pool->jobs_started);
    work(pool, 0);
    wait_for_change(&pool->jobs_finished, num_finished);
}

int pool_size(const Pool *pool) { return pool->size; }

void *pool_scratch(Pool *pool, size_t size) {
    if (size > pool->scratch_size) {
        free(pool->scratch);
        size = ROUND_UP(size + size / 4, CACHE_LINE); /* A growing context seldom reallocates. */
        pool->scratch = aligned_alloc(CACHE_LINE, size);
        pool->scratch_size = pool->scratch ? size : 0;
    }
    return pool->scratch;
}

void pool_charge(Pool *pool, Cost *cost) {
    if (pool->cost) pool->cost->nanoseconds += now();
    pool->cost = cost;
    if (cost) cost->nanoseconds -= now();
}

Pool *pool_create(int num_threads, Fork fork) {
    size_t size = sizeof(Pool) + num_threads * sizeof(Worker);
    Pool *pool = aligned_alloc(CACHE_LINE, size);
    if (!pool) return NULL;
    memset(pool, 0, size);
    Counter *counters[] = {&pool->jobs_started, &pool->jobs_finished};
    for (int i = 0; i < 2; i++) {
        pthread_mutex_init(&counters[i]->mutex, NULL);
        pthread_cond_init(&counters[i]->changed, NULL);
    }
    pool->fork = fork;
    /* If the system refuses a thread, the pool makes do with those that it has. */
    for (pool->size = 1; pool->size < num_threads; pool->size++) {
        Worker *worker = &pool->workers[pool->size];
        worker->pool = pool;
        if (!fork && pthread_create(&worker->thread, NULL, work_until_closed, worker)) break;
    }
    return pool;
}

void pool_destroy(Pool *pool) {
    pool->is_closing = true;
    advance(&pool->jobs_started);
    for (int i = 1; i < pool->size && !pool->fork; i++) pthread_join(pool->workers[i].thread, NULL);
    free(pool->scratch);
    free(pool);
}
