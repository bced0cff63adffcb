// A (batch, heads, length, width) array whose rows are contiguous, and start on 16-byte boundaries.
#pragma once
#include "common.cuh"

struct Heads {
    void* data;
    i64 batch_stride, head_stride, row_stride;

    template <typename T> T* row(int sample, int head, int position) const {
        return static_cast<T*>(data) + sample * batch_stride + head * head_stride + position * row_stride;
    }

    // Where each block has one head.
    template <typename T> T* of_block(int heads, u32 later = 0) const {
        return row<T>((blockIdx.x + later) / heads, (blockIdx.x + later) % heads, 0);
    }
};
