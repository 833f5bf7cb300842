// Writes one word past a small block if it is given an argument.
__global__ void fill(int *words, int count) {
    if (threadIdx.x < count) words[threadIdx.x] = 1;
}

int main(int arguments, char **) {
    int *words;
    cudaMalloc(&words, 100 * sizeof(int));
    fill<<<1, 256>>>(words, 100 + (arguments > 1));
    cudaDeviceSynchronize();
    cudaFree(words);
}
