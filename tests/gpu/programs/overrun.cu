// Writes one word past a small block if it is given an argument. The next block lies right behind it.
__global__ void fill(int *words, int count) {
    if (threadIdx.x < count) words[threadIdx.x] = 1;
}

int main(int arguments, char **) {
    int *first, *second;
    cudaMalloc(&first, 512), cudaMalloc(&second, 512);
    fill<<<1, 256>>>(first, 512 / sizeof(int) + (arguments > 1));
    cudaDeviceSynchronize();
    cudaFree(first), cudaFree(second);
}
