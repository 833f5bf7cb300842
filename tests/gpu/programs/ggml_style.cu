// Allocates as ggml does: one large cudaMalloc for the weights, beside a pool that grows by mapping pages and releases
// each handle at once. It resets the device between rounds, and knows nothing of vramp.
#include <cstdio>
#include <cstdlib>
#include <cuda.h>
#include <cuda_runtime.h>

#define CHECK(call) \
    if (int code = (call)) std::fprintf(stderr, "%s: %d\n", #call, code), std::exit(1)

constexpr size_t MIB = 1 << 20, WEIGHTS = 1024 * MIB, GROWTH = 64 * MIB, MOST_POOLED = 1024 * MIB;
constexpr size_t POOL_ADDRESSES = 32768 * MIB, ACTIVATIONS = 4 * GROWTH;
constexpr int ROUNDS = 3, BLOCKS = 1024, THREADS = 256;

#define EACH_WORD(index, bytes) \
    for (size_t index = blockIdx.x * THREADS + threadIdx.x; index < (bytes) / 4; index += BLOCKS * THREADS)

__global__ void load(unsigned *weights, unsigned seed) {
    EACH_WORD(index, WEIGHTS) weights[index] = (index + seed) * 2654435761u;
}

__global__ void activate(unsigned *activations, const unsigned *weights) {
    EACH_WORD(index, ACTIVATIONS) activations[index] = weights[index] ^ weights[WEIGHTS / 4 - 1 - index];
}

__global__ void add_up(const unsigned *activations, unsigned long long *sum) {
    unsigned long long own = 0;
    EACH_WORD(index, ACTIVATIONS) own += activations[index];
    atomicAdd(sum, own);
}

struct Pool {
    CUdeviceptr base = 0;
    size_t size = 0;

    Pool() { CHECK(cuMemAddressReserve(&base, POOL_ADDRESSES, 0, 0, 0)); }

    ~Pool() {
        CHECK(cuMemUnmap(base, size));
        CHECK(cuMemAddressFree(base, POOL_ADDRESSES));
    }

    bool grow() {
        CUmemAllocationProp properties = {};
        properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
        CUmemGenericAllocationHandle handle;
        CUresult created = cuMemCreate(&handle, GROWTH, &properties, 0);
        if (created == CUDA_ERROR_OUT_OF_MEMORY) return false;
        CHECK(created);
        CHECK(cuMemMap(base + size, GROWTH, 0, handle, 0));
        CHECK(cuMemRelease(handle));
        CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
        CHECK(cuMemSetAccess(base + size, GROWTH, &access, 1));
        size += GROWTH;
        return true;
    }
};

// The runtime may be gone by the time this is destroyed, so any code is acceptable.
static struct FreedAtExit {
    void *memory = nullptr;
    ~FreedAtExit() { cudaFree(memory); }
} freed_at_exit;

// The weights and the sum are left for the reset to free.
static unsigned long long evaluate(unsigned seed, size_t *pooled) {
    unsigned *weights;
    unsigned long long *sum, result;
    CHECK(cudaMalloc(&weights, WEIGHTS));
    CHECK(cudaMalloc(&sum, sizeof *sum));
    CHECK(cudaMemset(sum, 0, sizeof *sum));
    load<<<BLOCKS, THREADS>>>(weights, seed);

    Pool pool;
    while (pool.size < MOST_POOLED && pool.grow()) {}
    CHECK(pool.size < ACTIVATIONS);
    auto activations = reinterpret_cast<unsigned *>(pool.base + pool.size - ACTIVATIONS);
    activate<<<BLOCKS, THREADS>>>(activations, weights);
    add_up<<<BLOCKS, THREADS>>>(activations, sum);
    CHECK(cudaGetLastError());
    CHECK(cudaMemcpy(&result, sum, sizeof result, cudaMemcpyDeviceToHost));
    *pooled = pool.size / MIB;
    return result;
}

int main() {
    unsigned long long sums[ROUNDS];
    size_t pooled[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        if (round > 0) { CHECK(cudaDeviceReset()); }
        sums[round] = evaluate(round, &pooled[round]);
    }
    cudaDeviceProp properties;
    CHECK(cudaGetDeviceProperties(&properties, 0));
    CHECK(cudaMalloc(&freed_at_exit.memory, 8 * MIB));
    std::printf("{\"sums\": [%llu, %llu, %llu], \"pool_mib\": [%zu, %zu, %zu], \"total_mib\": %zu}\n", sums[0], sums[1],
                sums[2], pooled[0], pooled[1], pooled[2], properties.totalGlobalMem / MIB);
}
