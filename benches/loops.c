/* The timed loops of the call benchmarks. They are in C so that the interpreter's overhead is not measured.
 * Each gives nanoseconds per allocate-and-free pair, or -1 if a call failed. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

typedef struct {
    int (*allocate)(uint64_t *, size_t);
    int (*release)(uint64_t);
    int (*allocate_async)(uint64_t *, size_t, void *);
    int (*release_async)(uint64_t, void *);
} driver_t;

static double now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

double plain_pairs(const driver_t *driver, size_t size, size_t count) {
    double start = now_ns();
    for (size_t pair = 0; pair < count; pair++) {
        uint64_t address;
        if (driver->allocate(&address, size) != 0 || driver->release(address) != 0) return -1;
    }
    return (now_ns() - start) / count;
}

double ordered_pairs(const driver_t *driver, size_t size, size_t count, void *stream) {
    double start = now_ns();
    for (size_t pair = 0; pair < count; pair++) {
        uint64_t address;
        if (driver->allocate_async(&address, size, stream) != 0 || driver->release_async(address, stream) != 0) return -1;
    }
    return (now_ns() - start) / count;
}

/* Holds `live` blocks, and `count` times replaces one of the first `changing`, in a scattered order. */
double pairs_among_live(const driver_t *driver, size_t live, size_t changing, size_t count, void *stream) {
    uint64_t *blocks = calloc(live, sizeof *blocks);
    if (!blocks) return -1;
    int failed = 0;
    for (size_t index = 0; index < live; index++) failed |= driver->allocate_async(&blocks[index], 512, stream);
    double start = now_ns();
    for (size_t pair = 0; pair < count; pair++) {
        uint64_t *block = &blocks[pair * 7919 % changing];
        failed |= driver->release_async(*block, stream);
        failed |= driver->allocate_async(block, 512, stream);
    }
    double elapsed = now_ns() - start;
    for (size_t index = 0; index < live; index++) failed |= driver->release_async(blocks[index], stream);
    free(blocks);
    return failed ? -1 : elapsed / count;
}

typedef struct {
    const driver_t *driver;
    size_t count;
    void *stream;
    pthread_t thread;
    double nanoseconds;
} worker_t;

static void *work(void *argument) {
    worker_t *worker = argument;
    worker->nanoseconds = ordered_pairs(worker->driver, 4 << 20, worker->count, worker->stream);
    return NULL;
}

/* One thread for each stream, each making `count` pairs. The result is the wall time over all their pairs. */
double pairs_on_threads(const driver_t *driver, size_t count, void **streams, size_t threads) {
    worker_t workers[threads];
    double start = now_ns();
    for (size_t index = 0; index < threads; index++) {
        workers[index] = (worker_t){.driver = driver, .count = count, .stream = streams[index]};
        if (pthread_create(&workers[index].thread, NULL, work, &workers[index]) != 0) abort();
    }
    int failed = 0;
    for (size_t index = 0; index < threads; index++) {
        failed |= pthread_join(workers[index].thread, NULL) != 0 || workers[index].nanoseconds < 0;
    }
    return failed ? -1 : (now_ns() - start) / (count * threads);
}
