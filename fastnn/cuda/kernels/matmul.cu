// An activation's backward pass, which also sums its result down the columns for the bias before it.
#include "columns.cuh"
#include "special.cuh"

template <typename T, int V>
__global__ void __launch_bounds__(256) activation_gradient(
    const T* __restrict__ g, const T* __restrict__ kept, T* __restrict__ out, Real<T>* sums, i64 rows, int width) {
    using R = Real<T>;
    struct Inputs { Packed<T, V> g, kept; };
    i64 column = first_column<V>();
    Vec<R, V> total = filled<V>(R(0));
    grad_rows<4, true>(
        column < width ? rows : 0,
        [&](i64 row) { return Inputs{fetch<V>(g + row * width + column), fetch<V>(kept + row * width + column)}; },
        [&](i64 row, Inputs in) {
            Vec<R, V> gradient;
            UNROLL for (int i = 0; i < V; i++) total[i] += gradient[i] = formula<R>(in.g[i], in.kept[i]);
            store(out + row * width + column, gradient);
        });
    store_block_sums(sums + i64(blockIdx.y) * width + column, total, column < width);
}
