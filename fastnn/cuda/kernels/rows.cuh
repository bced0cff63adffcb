// Kernels that hold a whole row in registers, so that it is read once however many passes it takes.
//
// LANES threads share a row (a power of two under 32, or a multiple of 32). Each has ITEMS runs of V elements.
// threadIdx.x is the lane, and threadIdx.y the row within the block.
#pragma once
#include "common.cuh"

// Over the LANES threads of each of a block's ROWS, in a fixed order. Every thread must call it, and gets the result.
template <typename How, int LANES, int ROWS, typename R> inline R combine_lanes(R value) {
    UNROLL for (int distance = (LANES < 32 ? LANES : 32) / 2; distance; distance /= 2) {
        value = How::of(value, __shfl_xor_sync(0xffffffffu, value, distance));
    }
    if constexpr (LANES > 32) {
        __shared__ R warps[ROWS][LANES / 32];
        __syncthreads();
        if (threadIdx.x % 32 == 0) warps[threadIdx.y][threadIdx.x / 32] = value;
        __syncthreads();
        if constexpr (LANES > 256) {  // a lane reads one warp's
            value = threadIdx.x % 32 < LANES / 32 ? warps[threadIdx.y][threadIdx.x % 32] : How::template start<R>();
            return combine_lanes<How, 32, ROWS>(value);
        }
        value = warps[threadIdx.y][0];
        UNROLL for (int warp = 1; warp < LANES / 32; warp++) value = How::of(value, warps[threadIdx.y][warp]);
    }
    return value;
}

template <int V_, int LANES_, int ITEMS_> struct Row {
    static constexpr int V = V_, LANES = LANES_, ITEMS = ITEMS_;
    static constexpr int PER_BLOCK = LANES >= 128 ? 1 : 128 / LANES, THREADS = PER_BLOCK * LANES;

    static i64 number() { return i64(blockIdx.x) * PER_BLOCK + threadIdx.y; }

    // Call visit(item, column) for this thread's runs. Very long rows loop, and live in local memory.
    template <typename Visit> static void each(int width, Visit visit) {
        _Pragma("unroll (ITEMS <= 16 ? ITEMS : 1)") for (int item = 0; item < ITEMS; item++) {
            int column = (item * LANES + threadIdx.x) * V;
            if (column < width) visit(item, column);
        }
    }

    template <typename How, typename R> static R combine(R value) { return combine_lanes<How, LANES, PER_BLOCK>(value); }
};

// For values of type T: 16-bit results cannot tell the hardware's exponential from the exact one.
template <typename T, typename R> inline R exponential(R x) {
    if constexpr (is_half<T>) return quick_exp2(x * LOG2_E);
    else return exp(x);
}
