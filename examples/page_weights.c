/* Runs a model that is larger than the cap: its weights are paged, and its allocations replayed.
 *
 *   include=$(dirname "$(vramp paths header)") lib=$(dirname "$(vramp paths library)")
 *   cc examples/page_weights.c -I"$include" -L"$lib" -Wl,-rpath,"$lib" -lvramp -ldl -o page_weights
 *   ./page_weights                               # on a GPU
 *   vramp run --simulate 1G -- ./page_weights    # anywhere
 *
 * It looks the driver's functions up by name, so it needs no CUDA toolkit.
 */

#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <vramp.h>

#define LAYERS 12
#define LAYER_SIZE ((size_t)16 << 20)
#define PASSES 4
/* The default stream, on which blocking copies are ordered too. */
#define STREAM NULL

static int (*cuInit)(unsigned);
static int (*cuDevicePrimaryCtxRetain)(void **, int);
static int (*cuCtxSetCurrent)(void *);
static int (*cuMemAllocAsync)(vramp_address_t *, size_t, vramp_stream_t);
static int (*cuMemFreeAsync)(vramp_address_t, vramp_stream_t);
static int (*cuMemcpyHtoD_v2)(vramp_address_t, const void *, size_t);
static int (*cuMemcpyDtoH_v2)(void *, vramp_address_t, size_t);
static int (*cuMemcpyDtoDAsync_v2)(vramp_address_t, vramp_address_t, size_t, vramp_stream_t);

static void require(bool holds, const char *what, const char *why) {
    if (!holds) {
        fprintf(stderr, "%s: %s\n", what, why);
        exit(EXIT_FAILURE);
    }
}

static void check_vramp(vramp_error_t code, const char *call) { require(code == VRAMP_OK, call, vramp_last_error()); }

#define VRAMP(call) check_vramp(call, #call)
#define CUDA(call) require((call) == 0, #call, "the driver refused")
#define LOOK_UP(driver, name) require((*(void **)&name = dlsym(driver, #name)) != NULL, #name, "not in the driver")

static void start_gpu(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context;
    require(driver != NULL, "libcuda.so.1", "cannot be loaded");
    LOOK_UP(driver, cuInit);
    LOOK_UP(driver, cuDevicePrimaryCtxRetain);
    LOOK_UP(driver, cuCtxSetCurrent);
    LOOK_UP(driver, cuMemAllocAsync);
    LOOK_UP(driver, cuMemFreeAsync);
    LOOK_UP(driver, cuMemcpyHtoD_v2);
    LOOK_UP(driver, cuMemcpyDtoH_v2);
    LOOK_UP(driver, cuMemcpyDtoDAsync_v2);
    CUDA(cuInit(0));
    CUDA(cuDevicePrimaryCtxRetain(&context, 0));
    CUDA(cuCtxSetCurrent(context));
}

/* Stands in for reading a checkpoint. */
static const void *host_weights(int layer) {
    static unsigned char bytes[LAYER_SIZE];
    return memset(bytes, layer + 1, LAYER_SIZE);
}

/* Stands in for a kernel: copies the weights to an activation, which is then checked. */
static void compute(int layer, vramp_address_t weights) {
    static unsigned char read_back[LAYER_SIZE];
    vramp_address_t activation;
    CUDA(cuMemAllocAsync(&activation, LAYER_SIZE, STREAM));
    CUDA(cuMemcpyDtoDAsync_v2(activation, weights, LAYER_SIZE, STREAM));
    CUDA(cuMemcpyDtoH_v2(read_back, activation, LAYER_SIZE));
    require(memcmp(read_back, host_weights(layer), LAYER_SIZE) == 0, "a layer", "read back with the wrong bytes");
    CUDA(cuMemFreeAsync(activation, STREAM));
}

typedef struct {
    vramp_region_t *region;
    vramp_address_t base;
    vramp_graph_t *graph;
    vramp_signature_t signatures[LAYERS]; /* From each layer's last upload. */
} model_t;

/* Returns whether the layer had to be uploaded. */
static bool run_layer(model_t *model, int layer) {
    const size_t offset = (size_t)layer * LAYER_SIZE;
    const vramp_stream_t streams[] = {STREAM};
    vramp_signature_t signature;
    VRAMP(vramp_region_fault(model->region, offset, LAYER_SIZE, &signature));

    if (signature == VRAMP_MISS) {
        vramp_address_t temporary;
        VRAMP(vramp_graph_push(model->graph, "streamed layer"));
        CUDA(cuMemAllocAsync(&temporary, LAYER_SIZE, STREAM));
        CUDA(cuMemcpyHtoD_v2(temporary, host_weights(layer), LAYER_SIZE));
        compute(layer, temporary);
        CUDA(cuMemFreeAsync(temporary, STREAM));
        VRAMP(vramp_graph_pop(model->graph, NULL));
        return true;
    }

    const bool stale = signature != model->signatures[layer];
    if (stale) {
        CUDA(cuMemcpyHtoD_v2(model->base + offset, host_weights(layer), LAYER_SIZE));
        model->signatures[layer] = signature;
    }
    VRAMP(vramp_graph_push(model->graph, "resident layer"));
    compute(layer, model->base + offset);
    VRAMP(vramp_graph_pop(model->graph, NULL));
    VRAMP(vramp_region_unpin(model->region, offset, LAYER_SIZE, streams, 1));
    return stale;
}

int main(void) {
    const vramp_settings_t settings = {.struct_size = sizeof settings, .max_vram = "128M"};
    VRAMP(vramp_init(&settings));
    start_gpu();

    model_t model = {0};
    const vramp_region_options_t options = {.struct_size = sizeof options, .page_size = LAYER_SIZE};
    vramp_region_stats_t layout = {.struct_size = sizeof layout};
    VRAMP(vramp_region_create(0, LAYERS * LAYER_SIZE, &options, &model.region));
    VRAMP(vramp_region_stats(model.region, &layout));
    model.base = layout.base;
    VRAMP(vramp_graph_create(STREAM, 0, &model.graph));

    for (int pass = 1; pass <= PASSES; pass++) {
        int uploads = 0;
        VRAMP(vramp_graph_begin(model.graph));
        for (int layer = 0; layer < LAYERS; layer++) {
            uploads += run_layer(&model, layer);
        }
        VRAMP(vramp_graph_pop(model.graph, NULL));
        printf("pass %d: uploaded %d of %d layers\n", pass, uploads, LAYERS);
    }

    vramp_graph_stats_t graph = {.struct_size = sizeof graph};
    vramp_stats_t device = {.struct_size = sizeof device};
    VRAMP(vramp_graph_stats(model.graph, &graph));
    VRAMP(vramp_stats(0, &device));
    printf("replayed %" PRIu64 " allocations; peak %zu MiB\n", graph.replayed, device.peak_held_bytes >> 20);
    VRAMP(vramp_graph_destroy(model.graph));
    VRAMP(vramp_region_destroy(model.region));
    return EXIT_SUCCESS;
}
