// Depthwise convolution on channels-last images, with filters (taps, channels). A thread keeps V channels, so
// every load is 16 bytes wide, and the neighbouring pixels that it reads again come from the cache.
#include "columns.cuh"
#include "window.cuh"

template <typename T, int V> inline void add_product(Vec<Real<T>, V>& total, const T* first, const T* second) {
    Packed<T, V> x = fetch<V>(first), y = fetch<V>(second);
    UNROLL for (int i = 0; i < V; i++) total[i] += x[i] * y[i];
}

template <typename T, int V, typename Sliding>
__global__ void filter_channels(
    const T* __restrict__ images, const T* __restrict__ filters, const T* __restrict__ bias, T* __restrict__ result,
    Sizes sizes, u32 threads, u32 channels) {
    if (thread_number() >= threads) return;
    u32 number = u32(thread_number()) / (channels / V), channel = u32(thread_number()) % (channels / V) * V;
    Pixel out(number, sizes.out_height, sizes.out_width);
    Vec<Real<T>, V> total = load_or<V>(bias, channel, 0);
    _Pragma("unroll (Sliding::TAPS <= 49 ? Sliding::TAPS : 1)") for (int tap = 0; tap < Sliding::TAPS; tap++) {
        i64 pixel = Sliding::under(out, tap, sizes);
        if (pixel >= 0) add_product<T, V>(total, images + pixel * channels + channel, filters + tap * channels + channel);
    }
    store(result + i64(number) * channels + channel, total);
}

template <typename T, int V, typename Sliding>
__global__ void unfilter_channels(
    const T* __restrict__ g, const T* __restrict__ filters, T* __restrict__ result, Sizes sizes, u32 threads,
    u32 channels) {
    if (thread_number() >= threads) return;
    u32 number = u32(thread_number()) / (channels / V), channel = u32(thread_number()) % (channels / V) * V;
    Vec<Real<T>, V> total = filled<V>(Real<T>(0));
    Sliding::over(Pixel(number, sizes.height, sizes.width), sizes, [&](i64 out, int tap) {
        add_product<T, V>(total, g + out * channels + channel, filters + tap * channels + channel);
    });
    store(result + i64(number) * channels + channel, total);
}

// Each block sums its share of the pixels for TAPS neighbouring taps; blockIdx.z says which.
template <typename T, int V, typename Sliding, int TAPS>
__global__ void correlate_channels(
    const T* __restrict__ g, const T* __restrict__ images, Real<T>* __restrict__ parts, Sizes sizes, i64 pixels,
    int channels) {
    i64 channel = first_column<V>();
    Vec<Real<T>, V> sums[TAPS];
    UNROLL for (int tap = 0; tap < TAPS; tap++) sums[tap] = filled<V>(Real<T>(0));
    i64 first = channel < channels ? i64(blockIdx.y) * blockDim.y + threadIdx.y : pixels;
    for (i64 number = first; number < pixels; number += gridDim.y * blockDim.y) {
        Pixel out(number, sizes.out_height, sizes.out_width);
        Packed<T, V> slope = fetch<V>(g + number * channels + channel);
        UNROLL for (int tap = 0; tap < TAPS; tap++) {
            i64 pixel = Sliding::under(out, blockIdx.z * TAPS + tap, sizes);
            if (pixel < 0) continue;
            Packed<T, V> x = fetch<V>(images + pixel * channels + channel);
            UNROLL for (int i = 0; i < V; i++) sums[tap][i] += slope[i] * x[i];
        }
    }
    UNROLL for (int tap = 0; tap < TAPS; tap++) {
        i64 row = i64(blockIdx.y) * Sliding::TAPS + blockIdx.z * TAPS + tap;
        store_block_sums(parts + row * channels + channel, sums[tap], channel < channels);
    }
}
