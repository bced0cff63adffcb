// The explicit form of convolution. Patches are (groups, output pixels, WIDTH), where a row holds each tap's
// CHANNELS channels in turn, then zeros. blockIdx.y is the group.
#include "window.cuh"

// A thread writes SHARE values of a row. For a stem that is the whole row, which makes each value's tap a constant.
template <typename T, int V, typename Sliding, int CHANNELS, int WIDTH, int SHARE>
__global__ void im2col(const T* __restrict__ images, T* __restrict__ patches, Sizes sizes, i64 pixels) {
    i64 number = thread_number() / (WIDTH / SHARE);
    int first = thread_number() % (WIDTH / SHARE) * SHARE, all_channels = gridDim.y * CHANNELS;
    if (number >= pixels) return;
    Pixel out(number, sizes.out_height, sizes.out_width);
    auto source = [&](int column) -> const T* {
        i64 pixel = column < Sliding::TAPS * CHANNELS ? Sliding::under(out, column / CHANNELS, sizes) : -1;
        return pixel < 0 ? nullptr : images + pixel * all_channels + blockIdx.y * CHANNELS + column % CHANNELS;
    };
    Vec<Real<T>, V> runs[SHARE / V];
    UNROLL for (int run = 0; run < SHARE / V; run++) {
        if constexpr (CHANNELS % V == 0) {
            runs[run] = load_or<V>(source(first + run * V), 0, 0);
        } else {  // few channels are gathered one by one, and still stored 16 bytes at a time
            UNROLL for (int i = 0; i < V; i++) runs[run][i] = load_or<1>(source(first + run * V + i), 0, 0)[0];
        }
    }
    patches += (blockIdx.y * pixels + number) * WIDTH + first;
    UNROLL for (int run = 0; run < SHARE / V; run++) store(patches + run * V, runs[run]);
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
