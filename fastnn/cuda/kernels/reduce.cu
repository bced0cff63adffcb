// Sums, maxima and minima over the middle axis of (outer, length, inner).
//
// A long axis is split over gridDim.y blocks, whose results a second launch combines: (outer, splits, inner).
#include "columns.cuh"
#include "rows.cuh"

template <typename Out, typename R> inline void put(Out* to, R value, bool add) {
    *to = narrow<Out>(add ? value + R(widen(*to)) : value);
}

// For inner = 1.
template <typename T, typename Out, typename How, typename Shape>
__global__ void reduce_rows(const T* __restrict__ x, Out* out, i64 outer, i64 length, bool add) {
    using R = Real<T>;
    constexpr int V = Shape::V;
    i64 row = Shape::number(), stride = i64(gridDim.y) * Shape::LANES * V;
    i64 end = row < outer ? length : 0;
    R total = How::template start<R>();
    _Pragma("unroll 4") for (i64 at = (i64(blockIdx.y) * Shape::LANES + threadIdx.x) * V; at < end; at += stride) {
        Packed<T, V> values = fetch<V>(x + row * length + at);
        R run = values[0];
        UNROLL for (int i = 1; i < V; i++) run = How::of(run, values[i]);
        total = How::of(total, run);
    }
    total = Shape::template combine<How>(total);
    if (row < outer && threadIdx.x == 0) put(out + row * gridDim.y + blockIdx.y, total, add);
}

// blockIdx.x counts `tiles` of columns within each of the outer matrices.
template <typename T, typename Out, typename How, int V>
__global__ void __launch_bounds__(V == 1 ? 1024 : 256)
reduce_columns(const T* __restrict__ x, Out* out, i64 length, i64 inner, int tiles, bool add) {
    using R = Real<T>;
    i64 matrix = blockIdx.x / tiles, column = (i64(blockIdx.x % tiles) * blockDim.x + threadIdx.x) * V;
    x += matrix * length * inner + column;
    Vec<R, V> totals = filled<V>(How::template start<R>());
    for_rows<8, true>(
        column < inner ? length : 0, [&](i64 row) { return fetch<V>(x + row * inner); },
        [&](i64, Packed<T, V> values) { UNROLL for (int i = 0; i < V; i++) totals[i] = How::of(totals[i], values[i]); });
    totals = down_the_block<How>(totals);
    if (column < inner && threadIdx.y == 0) {
        UNROLL for (int i = 0; i < V; i++) put(out + (matrix * gridDim.y + blockIdx.y) * inner + column + i, totals[i], add);
    }
}

__global__ void positions(i64* out, i64 count) {
    if (thread_number() < count) out[thread_number()] = thread_number();
}
