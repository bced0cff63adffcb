// A convolution with stride 1 and few filters is bound by loading each pixel once for every tap. So a tile of the image
// is loaded once, with its border, and a tap is only an offset in the address that the tensor cores read: 64 channels of
// a pixel are one swizzled row of 128 bytes, and the swizzle follows the address.
#pragma once
#include "hopper.cuh"
#include "window.cuh"

constexpr int PIXEL_BYTES = 128, WIDE = 8, TALL = 16;

// A tile of LINES × WIDE pixels, with the border that a window needs.
template <typename Sliding, int LINES = TALL> struct Frame {
    static constexpr int ROWS = Sliding::Down::SIZE, COLUMNS = Sliding::Across::SIZE;
    static constexpr int PITCH = (WIDE + COLUMNS - 1) * PIXEL_BYTES, BYTES = (LINES + ROWS - 1) * PITCH;
    static constexpr int ROOM = (BYTES + 1023) / 1024 * 1024;

    static Corner around(Corner tile) {
        return {tile.image, Sliding::Down::input(tile.y, 0), Sliding::Across::input(tile.x, 0), tile.column};
    }
};

// Of tile `number`, where an image has `down` × `across` of them.
inline Corner corner_of(u32 number, u32 down, u32 across, int lines = TALL) {
    return {int(number / across / down), int(number / across % down) * lines, int(number % across) * WIDE};
}
