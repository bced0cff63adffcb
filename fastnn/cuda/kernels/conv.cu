// The explicit form of convolution. Patches are (groups, output pixels, WIDTH), where a row holds each tap's
// CHANNELS channels in turn, then zeros. blockIdx.y is the group.
#include "window.cuh"

template <typename T, int V, typename Sliding, int CHANNELS, int WIDTH>
__global__ void im2col(const T* __restrict__ images, T* __restrict__ patches, Sizes sizes, i64 pixels) {
    i64 number = thread_number() / (WIDTH / V);
    int column = thread_number() % (WIDTH / V) * V, all_channels = gridDim.y * CHANNELS;
    if (number >= pixels) return;
    Pixel out(number, sizes.out_height, sizes.out_width);
    auto source = [&](int column) -> const T* {
        i64 pixel = column < Sliding::TAPS * CHANNELS ? Sliding::under(out, column / CHANNELS, sizes) : -1;
        return pixel < 0 ? nullptr : images + pixel * all_channels + blockIdx.y * CHANNELS + column % CHANNELS;
    };
    Vec<Real<T>, V> values;
    if constexpr (CHANNELS % V == 0) {
        values = load_or<V>(source(column), 0, 0);
    } else {  // a stem: its few channels are gathered one by one, and still stored 16 bytes at a time
        UNROLL for (int i = 0; i < V; i++) values[i] = load_or<1>(source(column + i), 0, 0)[0];
    }
    store(patches + (blockIdx.y * pixels + number) * WIDTH + column, values);
}

template <typename T, int V, typename Sliding, int CHANNELS, int WIDTH>
__global__ void col2im(const T* __restrict__ patches, T* __restrict__ images, Sizes sizes, i64 pixels, i64 out_pixels) {
    i64 number = thread_number() / (CHANNELS / V);
    int channel = thread_number() % (CHANNELS / V) * V;
    if (number >= pixels) return;
    Vec<Real<T>, V> total = filled<V>(Real<T>(0));
    Sliding::over(Pixel(number, sizes.height, sizes.width), sizes, [&](i64 out, int tap) {
        Packed<T, V> values = fetch<V>(patches + (blockIdx.y * out_pixels + out) * WIDTH + tap * CHANNELS + channel);
        UNROLL for (int i = 0; i < V; i++) total[i] += values[i];
    });
    store(images + (number * gridDim.y + blockIdx.y) * CHANNELS + channel, total);
}
