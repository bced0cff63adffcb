// Attention's arrays.
#pragma once
#include "common.cuh"

// (batch, heads, length, width). Rows are contiguous, and start on 16-byte boundaries.
struct Heads {
    void* data;
    i64 batch_stride, head_stride, row_stride;

    template <typename T> T* row(int sample, int head, int position) const {
        return static_cast<T*>(data) + sample * batch_stride + head * head_stride + position * row_stride;
    }
};

// A mask or bias of (samples, heads, rows, columns). An axis that broadcasts has a size of 1 and a stride of 0.
struct MaskView {
    const void* data;
    int sizes[4];
    i64 strides[4];

    template <typename T> const T* matrix(int sample, int head) const {
        return static_cast<const T*>(data) + sample * strides[0] + head * strides[1];
    }
};
