// Pooling of channels-last images. A thread has V channels of one pixel.
#include "pool.cuh"

struct Place {
    i64 pixel;
    int channel;
};

template <int V> inline Place place_of_thread(int channels) {
    return {thread_number() / (channels / V), int(thread_number() % (channels / V)) * V};
}

template <typename T, int V, typename Sliding, typename Winner>
__global__ void max_pool(
    const T* __restrict__ images, T* __restrict__ out, Winner* __restrict__ winners, Sizes sizes, i64 pixels,
    int channels) {
    Place at = place_of_thread<V>(channels);
    if (at.pixel >= pixels) return;
    auto unchanged = [](Real<T> value, int) { return value; };
    auto best = window_maximum<Sliding, V>(images + at.channel, channels, at.pixel, sizes, unchanged);
    store(out + at.pixel * channels + at.channel, best.value);
    store(winners + at.pixel * channels + at.channel, best.tap);
}

template <typename T, int V, typename Sliding, typename Winner>
__global__ void max_unpool(
    const T* __restrict__ g, const Winner* __restrict__ winners, T* __restrict__ out, Sizes sizes, i64 cells,
    int channels) {
    Place at = place_of_thread<V>(channels);
    if (at.pixel >= cells) return;
    Unpooled<Sliding, Real<T>, V> cell(at.pixel, sizes);
    cell.gather(g + at.channel, winners + at.channel, channels, sizes);
    UNROLL for (int i = 0; i < cell.COUNT; i++) {
        if (cell.pixels[i] >= 0) store(out + i64(cell.pixels[i]) * channels + at.channel, cell.gradients[i]);
    }
}

// Along one axis, the inputs that each output averages. With no window `size`, they are even shares.
// Known at compile time, they cost no division.
template <int inputs_, int outputs_, int size, int stride, int padding, bool count_padding> struct Spans {
    static constexpr int inputs = inputs_, outputs = outputs_;

    int start(int output) const { return size ? output * stride - padding : output * inputs / outputs; }
    int end(int output) const { return size ? start(output) + size : ((output + 1) * inputs + outputs - 1) / outputs; }
    int first_input(int output) const { return maximum(start(output), 0); }
    int end_input(int output) const { return minimum(end(output), inputs); }
    int divisor(int output) const {
        return count_padding ? end(output) - start(output) : end_input(output) - first_input(output);
    }
    int first_output(int input) const {
        return size ? (maximum(input + padding - size + 1, 0) + stride - 1) / maximum(stride, 1) : input * outputs / inputs;
    }
    bool reaches(int output, int input) const { return output < outputs && start(output) <= input; }
};

template <typename T, int V, typename Down, typename Across, int channels>
__global__ void average_pool(const T* __restrict__ images, T* __restrict__ out, i64 pixels) {
    using R = Real<T>;
    Down down;
    Across across;
    Place at = place_of_thread<V>(channels);
    if (at.pixel >= pixels) return;
    Pixel pixel(at.pixel, down.outputs, across.outputs);
    int left = across.first_input(pixel.x), right = across.end_input(pixel.x), bottom = down.end_input(pixel.y);
    Vec<R, V> total = filled<V>(R(0));
    for (int y = down.first_input(pixel.y); y < bottom; y++) {
        const T* row = images + (i64(pixel.image) * down.inputs + y) * across.inputs * channels + at.channel;
        _Pragma("unroll 8") for (int x = left; x < right; x++) {
            Packed<T, V> values = fetch<V>(row + x * channels);
            UNROLL for (int i = 0; i < V; i++) total[i] += values[i];
        }
    }
    R share = R(1) / (down.divisor(pixel.y) * across.divisor(pixel.x));
    UNROLL for (int i = 0; i < V; i++) total[i] *= share;
    store(out + at.pixel * channels + at.channel, total);
}

template <typename T, int V, typename Down, typename Across, int channels>
__global__ void average_unpool(const T* __restrict__ g, T* __restrict__ out, i64 pixels) {
    using R = Real<T>;
    Down down;
    Across across;
    Place at = place_of_thread<V>(channels);
    if (at.pixel >= pixels) return;
    Pixel pixel(at.pixel, down.inputs, across.inputs);
    Vec<R, V> total = filled<V>(R(0));
    for (int y = down.first_output(pixel.y); down.reaches(y, pixel.y); y++) {
        const T* row = g + (i64(pixel.image) * down.outputs + y) * across.outputs * channels + at.channel;
        for (int x = across.first_output(pixel.x); across.reaches(x, pixel.x); x++) {
            Packed<T, V> values = fetch<V>(row + x * channels);
            R share = R(1) / (down.divisor(y) * across.divisor(x));
            UNROLL for (int i = 0; i < V; i++) total[i] += values[i] * share;
        }
    }
    store(out + at.pixel * channels + at.channel, total);
}
