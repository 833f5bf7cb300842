/* Allocates through every way of finding the driver's functions, and checks that vramp sees each call once. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <vramp.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))
#define LEGACY_STREAM ((void *)1)
#define PER_THREAD_STREAM ((void *)2)

enum { DEFAULT_FLAG, LEGACY_FLAG, PER_THREAD_FLAG };

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *), cuCtxSynchronize(void);
int cuMemAlloc_v2(uint64_t *, size_t), cuMemFree_v2(uint64_t);
int cuMemAllocAsync(uint64_t *, size_t, void *), cuMemFreeAsync(uint64_t, void *);
int cuMemAllocAsync_ptsz(uint64_t *, size_t, void *), cuMemFreeAsync_ptsz(uint64_t, void *);
int cuGetProcAddress(const char *, void **, int, uint64_t);
int cuGetProcAddress_v2(const char *, void **, int, uint64_t, int *);
int cuDriverGetVersion(int *);

static vramp_stats_t stats(void) {
    vramp_stats_t stats = {.struct_size = sizeof stats};
    CHECK(vramp_stats(0, &stats) == VRAMP_OK);
    return stats;
}

static void check_plain(int (*allocate)(uint64_t *, size_t), int (*release)(uint64_t)) {
    vramp_stats_t before = stats();
    uint64_t block;
    CHECK(allocate(&block, 4096) == 0 && stats().plain_allocations == before.plain_allocations + 1);
    CHECK(release(block) == 0 && stats().frees == before.frees + 1);
}

/* A malloc graph serves only the stream that it watches, which shows what the null stream was taken for. */
static void check_ordered(int (*allocate)(uint64_t *, size_t, void *), int (*release)(uint64_t, void *),
                          void *meaning) {
    for (void *watched = LEGACY_STREAM; watched; watched = watched == LEGACY_STREAM ? PER_THREAD_STREAM : NULL) {
        vramp_graph_t *graph;
        CHECK(vramp_graph_create(watched, 0, &graph) == VRAMP_OK && vramp_graph_begin(graph) == VRAMP_OK);
        vramp_stats_t before = stats();
        uint64_t block;
        CHECK(allocate(&block, 4096, NULL) == 0 && release(block, NULL) == 0);
        vramp_stats_t after = stats();
        CHECK(after.graph_allocations - before.graph_allocations == (watched == meaning));
        CHECK(after.ordered_allocations - before.ordered_allocations == (watched != meaning));
        CHECK(after.frees == before.frees + 1);
        CHECK(vramp_graph_pop(graph, NULL) == VRAMP_OK && vramp_graph_destroy(graph) == VRAMP_OK);
    }
}

static void check_handle(void *handle) {
    check_plain(dlsym(handle, "cuMemAlloc_v2"), dlsym(handle, "cuMemFree_v2"));
    check_ordered(dlsym(handle, "cuMemAllocAsync"), dlsym(handle, "cuMemFreeAsync"), LEGACY_STREAM);
    check_ordered(dlsym(handle, "cuMemAllocAsync_ptsz"), dlsym(handle, "cuMemFreeAsync_ptsz"), PER_THREAD_STREAM);
}

static void *ask(bool with_status, const char *name, int version, int flag) {
    void *address = NULL;
    CHECK((with_status ? cuGetProcAddress_v2(name, &address, version, flag, &(int){0})
                       : cuGetProcAddress(name, &address, version, flag)) == 0 && address);
    return address;
}

static void check_version(int version) {
    for (int with_status = 0; with_status < 2; with_status++)
        for (int flag = DEFAULT_FLAG; flag <= PER_THREAD_FLAG; flag++) {
            check_plain(ask(with_status, "cuMemAlloc", version, flag), ask(with_status, "cuMemFree", version, flag));
            if (version >= 11020)
                check_ordered(ask(with_status, "cuMemAllocAsync", version, flag),
                              ask(with_status, "cuMemFreeAsync", version, flag),
                              flag == PER_THREAD_FLAG ? PER_THREAD_STREAM : LEGACY_STREAM);
        }
}

int main(void) {
    void *context;
    int newest;
    CHECK(cuInit(0) == 0 && cuDevicePrimaryCtxRetain(&context, 0) == 0 && cuCtxSetCurrent(context) == 0);
    CHECK(vramp_init(NULL) == VRAMP_OK && cuDriverGetVersion(&newest) == 0);

    check_plain(cuMemAlloc_v2, cuMemFree_v2);
    check_ordered(cuMemAllocAsync, cuMemFreeAsync, LEGACY_STREAM);
    check_ordered(cuMemAllocAsync_ptsz, cuMemFreeAsync_ptsz, PER_THREAD_STREAM);
    check_handle(dlopen("libcuda.so.1", RTLD_NOW));
    check_handle(RTLD_DEFAULT);
    check_handle(RTLD_NEXT);
    for (const int *version = (const int[]){3020, 11020, 11030, 12000, newest, 0}; *version; version++)
        check_version(*version);

    vramp_stats_t last = stats();
    CHECK(cuCtxSynchronize() == 0 && last.driver_allocations == 0 && last.live_allocations == 0);
    printf("%d plain, %d ordered\n", (int)last.plain_allocations,
           (int)(last.ordered_allocations + last.graph_allocations));
}
