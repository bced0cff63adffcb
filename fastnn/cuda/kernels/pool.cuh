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

// Along one axis, inputs that lie under the same windows: a stride's worth of them, if the stride is small.
template <typename Along> struct Cells {
    static constexpr int SIZE = Along::STRIDE <= 2 ? Along::STRIDE : 1;
    static int count(int inputs) { return (inputs + Along::PADDING + SIZE - 1) / SIZE; }
    static int input(int cell, int i) { return cell * SIZE + i - Along::PADDING; }
    static int output(int cell, int nth) { return cell / (Along::STRIDE / SIZE) - nth; }
    // The tap of the nth window that is over the cell's ith input, or -1. For a whole stride it is a constant.
    static int tap(int cell, int i, int nth) { return Along::tap_at(cell % (Along::STRIDE / SIZE) * SIZE + i, nth); }
};

// A cell's input pixels (-1 outside the image), and their gradients: those of every window that each won.
template <typename Sliding, typename R, int V> struct Unpooled {
    using Down = Cells<typename Sliding::Down>;
    using Across = Cells<typename Sliding::Across>;
    static constexpr int COUNT = Down::SIZE * Across::SIZE;
    Pixel cell;
    int pixels[COUNT];
    Vec<R, V> gradients[COUNT] = {};

    Unpooled(u32 number, Sizes sizes) : cell(number, Down::count(sizes.height), Across::count(sizes.width)) {
        UNROLL for (int at = 0; at < COUNT; at++) {
            int y = Down::input(cell.y, at / Across::SIZE), x = Across::input(cell.x, at % Across::SIZE);
            bool inside = y >= 0 && y < sizes.height && x >= 0 && x < sizes.width;
            pixels[at] = inside ? (cell.image * sizes.height + y) * sizes.width + x : -1;
        }
    }

    // The arrays point at the thread's first channel.
    template <typename T, typename Winner> void gather(const T* g, const Winner* winners, int channels, Sizes sizes) {
        constexpr int WIDE = Sliding::Across::OVERLAP, WINDOWS = Sliding::Down::OVERLAP * WIDE;
        _Pragma("unroll (WINDOWS <= 9 ? WINDOWS : 1)") for (int nth = 0; nth < WINDOWS; nth++) {
            int y = Down::output(cell.y, nth / WIDE), x = Across::output(cell.x, nth % WIDE);
            bool exists = y >= 0 && y < sizes.out_height && x >= 0 && x < sizes.out_width;
            // Loads with no branch around them overlap.
            i64 out = exists ? (cell.image * sizes.out_height + y) * sizes.out_width + x : 0;
            Packed<Winner, V> won = fetch<V>(winners + out * channels);
            Vec<R, V> gradient = load<V>(g + out * channels);
            UNROLL for (int at = 0; at < COUNT; at++) {
                int row = Down::tap(cell.y, at / Across::SIZE, nth / WIDE);
                int column = Across::tap(cell.x, at % Across::SIZE, nth % WIDE);
                if (row < 0 || column < 0) continue;
                int tap = exists ? row * Sliding::Across::SIZE + column : -1;
                UNROLL for (int i = 0; i < V; i++) {
                    if (int(won.elements[i]) == tap) gradients[at][i] += gradient[i];
                }
            }
        }
    }
};
