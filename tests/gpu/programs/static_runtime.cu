// Uses both of the runtime's allocators and prints a checksum. It knows nothing of vramp.
#include <cstdio>
#include <cstdlib>
#include <cuda_runtime.h>

#define CHECK(call) \
    if (cudaError_t error = (call)) std::fprintf(stderr, "%s: %s\n", #call, cudaGetErrorName(error)), std::exit(1)

__global__ void fill(unsigned *words, size_t count, unsigned seed) {
    size_t index = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
    if (index < count) words[index] = seed * 2654435761u + index;
}

__global__ void add_up(const unsigned *words, size_t count, unsigned long long *sum) {
    size_t index = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
    if (index < count) atomicAdd(sum, words[index]);
}

int main() {
    unsigned long long *sum, result;
    CHECK(cudaMalloc(&sum, sizeof *sum));
    CHECK(cudaMemset(sum, 0, sizeof *sum));
    for (unsigned round = 0; round < 40; round++) {
        size_t count = (size_t(1) << round % 25) + round, blocks = (count + 255) / 256;
        unsigned *plain, *ordered;
        CHECK(cudaMalloc(&plain, 4 * count));
        CHECK(cudaMallocAsync(&ordered, 4 * count, 0));
        fill<<<blocks, 256>>>(plain, count, round);
        fill<<<blocks, 256>>>(ordered, count, ~round);
        add_up<<<blocks, 256>>>(plain, count, sum);
        add_up<<<blocks, 256>>>(ordered, count, sum);
        CHECK(cudaFreeAsync(ordered, 0));
        CHECK(cudaFree(plain));
    }
    CHECK(cudaMemcpy(&result, sum, sizeof result, cudaMemcpyDeviceToHost));
    std::printf("%llu\n", result);
}
