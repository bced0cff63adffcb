// Rows of a ring, chosen by the step number on the device. `key` is (seed, step).
#include "common.cuh"

template <typename T> __global__ void read_step_row(const T* table, const i64* key, T* out, i64 rows, i64 width) {
    if (thread_number() < width) out[thread_number()] = table[key[1] % rows * width + thread_number()];
}

template <typename T> __global__ void write_step_row(T* table, const i64* key, const T* values, i64 rows, i64 width) {
    if (thread_number() < width) table[key[1] % rows * width + thread_number()] = values[thread_number()];
}

// Keeps the GPU busy while the host queues a kernel that is to be timed.
__global__ void wait_cycles(i64 cycles) {
    for (i64 start = clock64(); clock64() - start < cycles;) {}
}
