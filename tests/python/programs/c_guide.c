/* The frame for the snippets of docs/guides/c-engine.md, which test_docs.py writes to snippets.h. */

#include <assert.h>
#include <string.h>

#include "snippets.h"

int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void **, int);
int cuCtxSetCurrent(void *);
int cuMemAllocAsync(vramp_address_t *, size_t, vramp_stream_t);
int cuMemFreeAsync(vramp_address_t, vramp_stream_t);

enum { LAYER_SIZE = 4096, PASSES = 2 };
static unsigned char bytes[LAYERS][LAYER_SIZE];
static int launches, misses;

void launch_layer(vramp_address_t weights, vramp_stream_t stream) {
    bool equal;
    check(vramp_compare(weights, bytes[launches++ % LAYERS], LAYER_SIZE, stream, &equal));
    assert(equal);
}

void launch_from_temporary_buffer(const layer_t *layer, vramp_stream_t stream) { misses++; }

void run_block(int index, vramp_stream_t stream) {
    vramp_address_t block;
    assert(cuMemAllocAsync(&block, LAYER_SIZE, stream) == 0 && cuMemFreeAsync(block, stream) == 0);
}

int main(void) {
    void *context;
    start();
    assert(cuInit(0) == 0 && cuDevicePrimaryCtxRetain(&context, 0) == 0 && cuCtxSetCurrent(context) == 0);

    for (int i = 0; i < LAYERS; i++) memset(bytes[i], i + 1, LAYER_SIZE);
    FILE *file = fopen("model.bin", "wb");
    assert(file && fwrite(bytes, sizeof bytes, 1, file) == 1 && fclose(file) == 0);
    run_from_file("model.bin", LAYER_SIZE, PASSES, NULL);
    assert(launches == PASSES * LAYERS);

    vramp_region_t *region;
    vramp_region_stats_t layout = {.struct_size = sizeof layout};
    layer_t layer = {.size = LAYER_SIZE, .host = bytes[0]};
    check(vramp_region_create(0, LAYER_SIZE, NULL, &region));
    check(vramp_region_stats(region, &layout));
    run_layer(region, layout.base, &layer, NULL);
    check(vramp_region_set_watermark(region, 0));
    run_layer(region, layout.base, &layer, NULL);
    assert(layer.uploaded && misses == 1);

    vramp_graph_t *graph;
    vramp_graph_stats_t stats = {.struct_size = sizeof stats};
    check(vramp_graph_create(NULL, 0, &graph));
    for (int pass = 0; pass < PASSES; pass++) run_pass(graph, NULL);
    check(vramp_graph_stats(graph, &stats));
    assert(stats.replayed > 0);
}
