// Rows of a ring, chosen by the step number on the device. `key` is (seed, step).
#include "random.cuh"

template <typename T> __global__ void read_step_row(const T* table, const i64* key, T* out, i64 rows, i64 width) {
    if (thread_number() < width) out[thread_number()] = table[key[1] % rows * width + thread_number()];
}

template <typename T> __global__ void write_step_row(T* table, const i64* key, const T* values, i64 rows, i64 width) {
    if (thread_number() < width) table[key[1] % rows * width + thread_number()] = values[thread_number()];
}

// A seed and an offset for cuDNN's own generator, which its attention dropout uses.
__global__ void attention_seed(const i64* key, i64* out, i64 site, i64 first) {
    out[0] = mix(stream_of(key, site) + first);
    out[2] = 0;  // 16 bytes on, since cuDNN wants each aligned
}

// Keeps the GPU busy while the host queues a kernel that is to be timed.
__global__ void wait_cycles(i64 cycles) {
    for (i64 start = clock64(); clock64() - start < cycles;) {}
}
