// Kernels that walk down the columns of a row-major matrix.
//
// A thread keeps V neighbouring columns, so what belongs to a column (a sum, a scale) stays in registers.
// threadIdx.x and blockIdx.x run across the columns, threadIdx.y and blockIdx.y down the rows.
#pragma once
#include "common.cuh"

template <int V> inline i64 first_column() { return thread_number() * V; }

// Call use(row, read(row)) for this thread's rows, with DEPTH reads in flight before the first use.
// A REVERSED walk starts where the kernel before it ended, on what is still in the L2 cache.
template <int DEPTH, bool REVERSED = false, typename Read, typename Use>
inline void for_rows(i64 rows, Read read, Use use) {
    i64 stride = i64(gridDim.y) * blockDim.y * DEPTH;
    for (i64 base = i64(blockIdx.y) * blockDim.y * DEPTH + threadIdx.y; base < rows; base += stride) {
        auto row = [&](int i) { return REVERSED ? rows - 1 - (base + i * blockDim.y) : base + i * blockDim.y; };
        if (base + (DEPTH - 1) * blockDim.y < rows) {
            decltype(read(base)) held[DEPTH];
            UNROLL for (int i = 0; i < DEPTH; i++) held[i] = read(row(i));
            UNROLL for (int i = 0; i < DEPTH; i++) use(row(i), held[i]);
        } else if constexpr (sizeof(read(base)) <= 8) {  // partial sums: this last batch is most of the work
            decltype(read(base)) held[DEPTH];
            UNROLL for (int i = 0; i < DEPTH; i++) held[i] = read(row(base + i * blockDim.y < rows ? i : 0));
            UNROLL for (int i = 0; i < DEPTH; i++) {
                if (base + i * blockDim.y < rows) use(row(i), held[i]);
            }
        } else {
            _Pragma("unroll 1") for (int i = 0; base + i * blockDim.y < rows; i++) use(row(i), read(row(i)));
        }
    }
}

// For work that has enough loads of its own in flight.
template <typename Visit> inline void for_each_row(i64 rows, Visit visit) {
    for (i64 row = i64(blockIdx.y) * blockDim.y + threadIdx.y; row < rows; row += i64(gridDim.y) * blockDim.y) visit(row);
}

// Combine over threadIdx.y, whose extent is a power of two, in a fixed order. Row 0 gets the result.
template <typename How, typename R, int V> inline Vec<R, V> down_the_block(Vec<R, V> values) {
    __shared__ R tile[V][V <= 2 ? 1024 : 256];
    int self = threadIdx.y * blockDim.x + threadIdx.x;
    __syncthreads();
    for (int half = blockDim.y / 2; half; half /= 2) {
        if (threadIdx.y >= half && threadIdx.y < 2 * half) {
            UNROLL for (int i = 0; i < V; i++) tile[i][self] = values[i];
        }
        __syncthreads();
        if (threadIdx.y < half) {
            UNROLL for (int i = 0; i < V; i++) values[i] = How::of(values[i], tile[i][self + half * blockDim.x]);
        }
    }
    return values;
}

// Write this block's column sums. A second kernel adds the blocks up, so no atomics are needed.
template <typename R, int V> inline void store_block_sums(R* to, Vec<R, V> sums, bool in_bounds) {
    sums = down_the_block<Sum>(sums);
    if (in_bounds && threadIdx.y == 0) store(to, sums);
}
