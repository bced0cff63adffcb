// Batch normalisation of channels-last images, with the ReLU and the max-pool that follow it.
#include "columns.cuh"
#include "pool.cuh"

// The full-size result is never stored. Each winner's x is, so that the backward sums read a pooled array.
// A window that the ReLU shuts has no winner.
template <typename T, int V, bool RELU, typename Sliding, typename Winner>
__global__ void __launch_bounds__(256) normalize_and_pool(
    const T* __restrict__ x, const Real<T>* means, const Real<T>* scales, const Real<T>* biases, T* __restrict__ out,
    Winner* __restrict__ winners, T* __restrict__ winning_x, Sizes sizes, i64 pixels, int channels) {
    using R = Real<T>;
    i64 column = first_column<V>();
    if (column >= channels) return;
    Vec<R, V> mean = load<V>(means + column), scale = load<V>(scales + column), bias = load<V>(biases + column);
    auto normalize = [&](R value, int i) { return fma(value - mean[i], scale[i], bias[i]); };
    for_each_row(pixels, [&](i64 pixel) {
        Best<R, V> best = window_maximum<Sliding, V>(x + column, channels, pixel, sizes, normalize);
        UNROLL for (int i = 0; i < V; i++) {
            if (RELU && best.value[i] <= 0) best.value[i] = 0, best.tap[i] = Sliding::TAPS;
        }
        store(out + pixel * channels + column, best.value);
        store(winners + pixel * channels + column, best.tap);
        store(winning_x + pixel * channels + column, best.input);
    });
}

template <typename T, int V, typename Sliding, typename Winner>
__global__ void __launch_bounds__(256, 2) pooled_input_gradient(
    const T* __restrict__ x, const T* __restrict__ g, const Winner* __restrict__ winners, const Real<T>* means,
    const Real<T>* scales, const Real<T>* slopes, const Real<T>* offsets, T* __restrict__ out, Sizes sizes, i64 cells,
    int channels) {
    using R = Real<T>;
    i64 column = first_column<V>();
    if (column >= channels) return;
    Vec<R, V> mean = load<V>(means + column), scale = load<V>(scales + column);
    Vec<R, V> slope = load<V>(slopes + column), offset = load<V>(offsets + column);
    using Cell = Unpooled<Sliding, R, V>;
    for_each_row(cells, [&](i64 number) {
        Cell cell(number, sizes);
        Packed<T, V> inputs[Cell::COUNT];
        UNROLL for (int at = 0; at < Cell::COUNT; at++) {
            inputs[at] = fetch<V>(x + i64(maximum(cell.pixels[at], 0)) * channels + column);
        }
        cell.gather(g + column, winners + column, channels, sizes);
        UNROLL for (int at = 0; at < Cell::COUNT; at++) {
            Vec<R, V>& result = cell.gradients[at];
            UNROLL for (int i = 0; i < V; i++) {
                result[i] = result[i] * scale[i] + ((inputs[at][i] - mean[i]) * slope[i] + offset[i]);
            }
            if (cell.pixels[at] >= 0) store(out + i64(cell.pixels[at]) * channels + column, result);
        }
    });
}
