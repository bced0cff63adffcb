// Softmax and its logarithm along rows.
#include "rows.cuh"

// With `causal_rows`, rows come in blocks of that many, and a block's row i sees columns 0 to i.
template <typename T, typename Shape, bool LOG>
__global__ void __launch_bounds__(Shape::THREADS) softmax_rows(
    const T* __restrict__ x, T* __restrict__ out, i64 rows, int width, int causal_rows, bool masked_to_zero) {
    using R = Real<T>;
    constexpr int V = Shape::V;
    i64 row = Shape::number();
    int extent = row < rows ? width : 0, last_seen = causal_rows ? row % causal_rows : width;
    Packed<T, V> held[Shape::ITEMS];
    Shape::each(extent, [&](int item, int column) { held[item] = fetch<V>(x + row * width + column); });
    auto value = [&](int item, int column, int i) { return column + i <= last_seen ? held[item][i] : -infinity<R>(); };

    R largest = -infinity<R>(), total = 0;
    Shape::each(extent, [&](int item, int column) {
        UNROLL for (int i = 0; i < V; i++) largest = fmax(largest, value(item, column, i));
    });
    largest = Shape::template combine<Max>(largest);
    if (masked_to_zero && largest == -infinity<R>()) largest = 0;
    Shape::each(extent, [&](int item, int column) {
        UNROLL for (int i = 0; i < V; i++) total += exponential<T>(value(item, column, i) - largest);
    });
    total = Shape::template combine<Sum>(total);
    R normalizer = LOG ? log(total) : total == 0 ? 0 : 1 / total;
    Shape::each(extent, [&](int item, int column) {
        Vec<R, V> result;
        UNROLL for (int i = 0; i < V; i++) {
            R shifted = value(item, column, i) - largest;
            result[i] = LOG ? shifted - normalizer : exponential<T>(shifted) * normalizer;
        }
        store(out + row * width + column, result);
    });
}

template <typename T, typename Shape, bool LOG>
__global__ void __launch_bounds__(Shape::THREADS) softmax_rows_backward(
    const T* __restrict__ g, const T* __restrict__ result, T* __restrict__ out, i64 rows, int width) {
    using R = Real<T>;
    constexpr int V = Shape::V;
    i64 row = Shape::number();
    int extent = row < rows ? width : 0;
    Packed<T, V> gradient[Shape::ITEMS], output[Shape::ITEMS];
    Shape::each(extent, [&](int item, int column) {
        gradient[item] = fetch<V>(g + row * width + column);
        output[item] = fetch<V>(result + row * width + column);
    });
    R total = 0;
    Shape::each(extent, [&](int item, int) {
        UNROLL for (int i = 0; i < V; i++) total += LOG ? gradient[item][i] : gradient[item][i] * output[item][i];
    });
    total = Shape::template combine<Sum>(total);
    Shape::each(extent, [&](int item, int column) {
        Vec<R, V> values = widen(gradient[item]);
        UNROLL for (int i = 0; i < V; i++) {
            values[i] = LOG ? values[i] - exponential<T>(output[item][i]) * total : (values[i] - total) * output[item][i];
        }
        store(out + row * width + column, values);
    });
}
