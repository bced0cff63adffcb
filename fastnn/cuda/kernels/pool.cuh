// The two halves of max-pooling, for the plain kernels and for those fused with batch normalisation.
#pragma once
#include "window.cuh"

template <typename R, int V> struct Best {
    Vec<R, V> value, input;  // after and before the transform
    Vec<int, V> tap;
};

// The first largest transform(input, i) in a window. `images` points at the thread's first channel.
template <typename Sliding, int V, typename T, typename Transform>
inline Best<Real<T>, V> window_maximum(const T* images, int channels, i64 number, Sizes sizes, Transform transform) {
    using R = Real<T>;
    constexpr int TAPS = Sliding::TAPS, DEPTH = TAPS <= 9 ? TAPS : 1;
    Pixel out(number, sizes.out_height, sizes.out_width);
    Best<R, V> best{filled<V>(-infinity<R>()), filled<V>(R(0)), filled<V>(0)};
    for (int first = 0; first < TAPS; first += DEPTH) {
        Packed<T, V> held[DEPTH];
        int pixels[DEPTH];
        UNROLL for (int tap = 0; tap < DEPTH; tap++) {  // loads with no branch around them overlap
            pixels[tap] = Sliding::under(out, first + tap, sizes);
            held[tap] = fetch<V>(images + i64(pixels[tap] < 0 ? 0 : pixels[tap]) * channels);
        }
        UNROLL for (int tap = 0; tap < DEPTH; tap++) {
            if (pixels[tap] < 0) continue;
            UNROLL for (int i = 0; i < V; i++) {
                R input = held[tap][i], value = transform(input, i);
                if (value > best.value[i] || value != value) {
                    best.value[i] = value, best.input[i] = input, best.tap[i] = first + tap;
                }
            }
        }
    }
    return best;
}

// An input pixel's gradient: that of every window which it won.
template <typename Sliding, int V, typename T, typename Winner>
inline Vec<Real<T>, V> won_gradient(const T* g, const Winner* winners, int channels, i64 number, Sizes sizes) {
    Vec<Real<T>, V> total = filled<V>(Real<T>(0));
    Sliding::template over<true>(Pixel(number, sizes.height, sizes.width), sizes, [&](i64 out, int tap) {
        Packed<Winner, V> won = fetch<V>(winners + out * channels);
        Packed<T, V> gradient = fetch<V>(g + out * channels);
        UNROLL for (int i = 0; i < V; i++) total[i] += int(won.elements[i]) == tap ? gradient[i] : 0;
    });
    return total;
}
