// Convolution from 64 channels to 64 with stride 1, as in ResNet's stem and first stage. For Hopper cards.
//
// With so few channels, a general kernel is bound by loading each pixel once for every tap. Here a tile of the
// image is loaded once, with its border, and a tap is only an offset in the address that the tensor cores read:
// a pixel is one swizzled row of 128 bytes, and the swizzle follows the address.
#include "hopper.cuh"
#include "window.cuh"

constexpr int CHANNELS = 64, PIXEL_BYTES = 128, WIDE = 8, TALL = 16, TILE_BYTES = WIDE * TALL * PIXEL_BYTES;

// A tile with the border that a window needs.
template <typename Sliding> struct Framed {
    static constexpr int ROWS = Sliding::Down::SIZE, COLUMNS = Sliding::Across::SIZE, PATCH = Sliding::TAPS * CHANNELS;
    static constexpr int PITCH = (WIDE + COLUMNS - 1) * PIXEL_BYTES, BYTES = (TALL + ROWS - 1) * PITCH;
    static constexpr int ROOM = (BYTES + 1023) / 1024 * 1024;
    static Corner around(Corner tile) { return {tile.image, Sliding::Down::input(tile.y, 0), Sliding::Across::input(tile.x, 0)}; }
};

// This block's tiles: every gridDim.x-th.
struct Tiles {
    int images, down, across;

    int count() const { return (images * down * across - 1 - int(blockIdx.x)) / int(gridDim.x) + 1; }
    Corner corner(int turn) const {
        u32 tile = blockIdx.x + turn * gridDim.x;
        return {int(tile / across / down), int(tile / across % down) * TALL, int(tile % across) * WIDE};
    }
};

// The result is computed transposed, channels by pixels, so that all the filters can stay in registers.
// Two blocks share a multiprocessor: one multiplies while the other stores.
template <typename T, typename Sliding>
__global__ void __launch_bounds__(128, 2) narrow_convolution(
    const __grid_constant__ TensorMap images, const __grid_constant__ TensorMap out, const T* filters, Tiles tiles) {
    using Frame = Framed<Sliding>;
    constexpr int STAGES = 3, PATCH = Frame::PATCH, PITCH = Frame::PITCH;
    u32 first_stage = aligned_shared(), result = first_stage + STAGES * Frame::ROOM;
    auto filled = [&](int turn) { return Barrier{result + TILE_BYTES + 8 * (turn % STAGES)}; };
    auto framed = [&](int turn) { return first_stage + turn % STAGES * Frame::ROOM; };
    int turns = tiles.count(), warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    auto order = [&](int turn) {
        if (turn >= turns) return;
        filled(turn).arrive_expecting(Frame::BYTES);
        load_box(framed(turn), images, Frame::around(tiles.corner(turn)), filled(turn));
    };
    if (threadIdx.x == 0) {
        for (int stage = 0; stage < STAGES; stage++) filled(stage).init(1);
        publish_shared();
        for (int turn = 0; turn < STAGES; turn++) order(turn);
    }
    Vec<u32, 4> slices[PATCH / 16];
    const u32* own = reinterpret_cast<const u32*>(filters + (16 * warp + lane / 4) * PATCH) + lane % 4;
    UNROLL for (int i = 0; i < PATCH / 4; i++) slices[i / 4][i % 4] = own[i % 2 * 4 * PATCH + i / 2 * 4];
    __syncthreads();

    Vec<float, 64> sums = {};
    for (int turn = 0; turn < turns; turn++) {
        filled(turn).wait(turn / STAGES % 2);
        u64 pixels = operand_at(framed(turn), 16, PITCH);
        pin(sums);
        wgmma_fence();
        UNROLL for (int slice = 0; slice < PATCH / 16; slice++) {
            int tap = slice / 4, offset = tap / Frame::COLUMNS * PITCH + tap % Frame::COLUMNS * PIXEL_BYTES + slice % 4 * 32;
            multiply<T, false>(sums, slices[slice], advanced(pixels, offset), slice);
        }
        wgmma_commit();
        if (threadIdx.x == 0) wait_until_stores_have_read();
        wgmma_wait<0>();
        pin(sums);
        __syncthreads();

        UNROLL for (int row = 0; row < TALL; row += 2) {
            Vec<u32, 4> quarters;
            UNROLL for (int i = 0; i < 4; i++) quarters[i] = narrow_pair<T>(sums[4 * row + 2 * i], sums[4 * row + 2 * i + 1]);
            int pixel = (row + lane / 16) * WIDE + lane % 8, run = 2 * warp + lane / 8 % 2;
            store_quarters_at<true>(swizzled(result, pixel, run), quarters);
        }
        publish_shared();
        __syncthreads();
        if (threadIdx.x == 0) store_box(out, tiles.corner(turn), result), order(turn + STAGES);
    }
    if (threadIdx.x == 0) wait_until_stores_are_done();
}

// The filters' gradient, gᵀ × patches: each block leaves its tiles' share in `parts`, (blocks, 64, PATCH).
// A warpgroup has one row of taps. Its taps are boxes side by side, one pixel apart.
template <typename T, typename Sliding>
__global__ void __launch_bounds__(128 * Sliding::Down::SIZE, 1) narrow_filter_gradient(
    const __grid_constant__ TensorMap images, const __grid_constant__ TensorMap g, float* parts, Tiles tiles) {
    using Frame = Framed<Sliding>;
    constexpr int STAGES = 4, PATCH = Frame::PATCH, PITCH = Frame::PITCH, STAGE_BYTES = Frame::ROOM + TILE_BYTES;
    u32 first_stage = aligned_shared();
    auto filled = [&](int turn) { return Barrier{first_stage + STAGES * STAGE_BYTES + 8 * (turn % STAGES)}; };
    auto framed = [&](int turn) { return first_stage + turn % STAGES * STAGE_BYTES; };
    int turns = tiles.count(), tap_row = __shfl_sync(0xffffffffu, threadIdx.x / 128, 0), self = threadIdx.x % 128;
    auto order = [&](int turn) {
        if (turn >= turns) return;
        filled(turn).arrive_expecting(Frame::BYTES + TILE_BYTES);
        load_box(framed(turn), images, Frame::around(tiles.corner(turn)), filled(turn));
        load_box(framed(turn) + Frame::ROOM, g, tiles.corner(turn), filled(turn));
    };
    if (threadIdx.x == 0) {
        for (int stage = 0; stage < STAGES; stage++) filled(stage).init(1);
        publish_shared();
        for (int turn = 0; turn < STAGES; turn++) order(turn);
    }
    __syncthreads();

    Vec<float, 32 * Frame::COLUMNS> sums = {};
    pin(sums);
    for (int turn = 0; turn < turns; turn++) {
        filled(turn).wait(turn / STAGES % 2);
        u64 slopes = operand_at(framed(turn) + Frame::ROOM);
        u64 pixels = operand_at(framed(turn) + tap_row * PITCH, PIXEL_BYTES, PITCH);
        wgmma_fence();
        UNROLL for (int row = 0; row < TALL; row += 2) {
            multiply<T, true, true>(sums, advanced(slopes, row * WIDE * PIXEL_BYTES), advanced(pixels, row * PITCH), true);
        }
        wgmma_commit();
        wgmma_wait<1>();
        __syncthreads();  // all have finished with the tile before this one
        if (threadIdx.x == 0 && turn) order(turn - 1 + STAGES);
    }
    wgmma_wait<0>();
    pin(sums);
    int filter = self / 32 * 16 + self % 32 / 4;
    parts += (blockIdx.x * CHANNELS + filter) * PATCH + tap_row * Frame::COLUMNS * CHANNELS + self % 4 * 2;
    UNROLL for (int i = 0; i < 16 * Frame::COLUMNS; i++) {
        store(parts + i % 2 * 8 * PATCH + i / 2 * 8, Vec<float, 2>{sums[2 * i], sums[2 * i + 1]});
    }
}
