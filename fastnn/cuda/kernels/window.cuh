// A window that slides over channels-last images. Its geometry is known at compile time, so its loops unroll.
#pragma once
#include "common.cuh"

struct Sizes {
    int height, width, out_height, out_width;
};

struct Pixel {
    int image, y, x;
    Pixel(u32 number, u32 height, u32 width)
        : image(number / width / height), y(number / width % height), x(number % width) {}
};

template <int SIZE_, int STRIDE_, int PADDING_, int DILATION_> struct Axis {
    static constexpr int SIZE = SIZE_, STRIDE = STRIDE_, PADDING = PADDING_, DILATION = DILATION_;
    static constexpr int SPAN = (SIZE - 1) * DILATION + 1, OVERLAP = (SPAN + STRIDE - 1) / STRIDE;

    static int input(int output, int tap) { return output * STRIDE - PADDING + tap * DILATION; }

    // The nth window, counting backwards, that may lie over `input`, and its tap there or -1.
    static int output_over(int input, int nth) { return u32(input + PADDING) / STRIDE - nth; }
    static int tap_over(int input, int nth) { return tap_at(u32(input + PADDING) % STRIDE, nth); }
    static int tap_at(int place_in_stride, int nth) {
        int offset = place_in_stride + nth * STRIDE;
        return offset < SPAN && offset % DILATION == 0 ? offset / DILATION : -1;
    }

    // Both, with no tap for a window that is past the image's edge.
    static int covering(int input, int nth, int outputs, int& output) {
        output = output_over(input, nth);
        return output >= 0 && output < outputs ? tap_over(input, nth) : -1;
    }
};

template <typename Down_, typename Across_> struct Window {
    using Down = Down_;
    using Across = Across_;
    static constexpr int TAPS = Down::SIZE * Across::SIZE;

    // The input pixel under one tap of an output pixel's window, or -1 in the padding.
    static int under(Pixel out, int tap, Sizes sizes) {
        int y = Down::input(out.y, tap / Across::SIZE), x = Across::input(out.x, tap % Across::SIZE);
        bool inside = y >= 0 && y < sizes.height && x >= 0 && x < sizes.width;
        return inside ? (out.image * sizes.height + y) * sizes.width + x : -1;
    }

    // Call visit(output pixel, tap) for each window over an input pixel. Gathering so needs no atomics.
    template <typename Visit> static void over(Pixel in, Sizes sizes, Visit visit) {
        constexpr int COUNT = Down::OVERLAP * Across::OVERLAP;
        _Pragma("unroll (COUNT <= 16 ? COUNT : 1)") for (int nth = 0; nth < COUNT; nth++) {
            int y, x;
            int row = Down::covering(in.y, nth / Across::OVERLAP, sizes.out_height, y);
            int column = Across::covering(in.x, nth % Across::OVERLAP, sizes.out_width, x);
            if (row >= 0 && column >= 0) {
                visit(i64((in.image * sizes.out_height + y) * sizes.out_width + x), row * Across::SIZE + column);
            }
        }
    }
};
