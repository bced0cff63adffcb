// The filters' gradient of a convolution from 64 channels to 64 with stride 1, on frames. For Hopper cards.
#include "hopper.cuh"
#include "frames.cuh"

constexpr int CHANNELS = 64, TILE_BYTES = WIDE * TALL * PIXEL_BYTES;

// This block's tiles: every gridDim.x-th.
struct Tiles {
    int images, down, across;

    int count() const { return (images * down * across - 1 - int(blockIdx.x)) / int(gridDim.x) + 1; }
    Corner corner(int turn) const { return corner_of(blockIdx.x + turn * gridDim.x, down, across); }
};

// The filters' gradient, gᵀ × patches: each block leaves its tiles' share in `parts`, (blocks, 64, PATCH).
// A warpgroup has one row of taps. Its taps are boxes side by side, one pixel apart.
template <typename T, typename Sliding>
__global__ void __launch_bounds__(128 * Sliding::Down::SIZE, 1) narrow_filter_gradient(
    const __grid_constant__ TensorMap images, const __grid_constant__ TensorMap g, float* parts, Tiles tiles) {
    using Frame = ::Frame<Sliding>;
    constexpr int STAGES = 4, PATCH = Sliding::TAPS * CHANNELS, PITCH = Frame::PITCH, STAGE_BYTES = Frame::ROOM + TILE_BYTES;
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
