// The main loop of a GEMM whose result goes straight into a fused loop, on Hopper. `gemm.cu` is the kernel around it.
//
// Blocks are persistent. Two warpgroups take turns: one multiplies a 128 × 128 tile with WGMMA while the other runs the
// epilogue of the tile before. A third only orders TMA's loads. The blocks of a cluster take tiles one above the other,
// and each multicasts its share of b to all, since a tile of this size is otherwise bound by the L2 cache.
#pragma once
#include "fused.cuh"
#include "hopper.cuh"
#include "window.cuh"

constexpr int SIDE = 128, DEPTH = 64, STAGES = 5;
constexpr int BOX_BYTES = SIDE * 128, PAIR_BYTES = 2 * BOX_BYTES;  // a stage is a's box and b's; a tile is two boxes
enum Named { TURN = 1, GROUP = 3 };  // barrier names, one of each for each warpgroup

// A tile's rows of a, when that is a matrix.
struct Rows {
    static constexpr int TAPS = 1;
    int top;

    Rows(int top) : top(top) {}
    void load(u32 to, const TensorMap& a, int, int inner, Barrier arrival) const { load_box(to, a, top, inner, arrival); }
};

// The same in an implicit GEMM: the patches behind results of HEIGHT × WIDTH, which TMA gathers a tap at a time.
template <typename Window, int HEIGHT, int WIDTH> struct Patches {
    using Down = typename Window::Down;
    using Across = typename Window::Across;
    static constexpr int TAPS = Window::TAPS;
    Pixel first;

    Patches(int top) : first(top, HEIGHT, WIDTH) {}
    void load(u32 to, const TensorMap& a, int tap, int inner, Barrier arrival) const {
        Corner at = {first.image, Down::input(first.y, 0), Across::input(first.x, 0), inner};
        load_taps(to, a, at, tap / Across::SIZE * Down::DILATION, tap % Across::SIZE * Across::DILATION, arrival);
    }
};

// K is INNER values at each of A's taps. b is (N, taps, INNER) in memory or, if B_BY_ROWS, (INNER, taps in reverse, N):
// the same filters, for a convolution and for its images' gradient. Past INNER, a is zero, so b may be anything finite.
template <typename T, typename A, int COLUMNS, int INNER, bool B_BY_ROWS, int CLUSTER> struct MainLoop {
    static constexpr int ACROSS = (COLUMNS + SIDE - 1) / SIDE, DEEP = (INNER + DEPTH - 1) / DEPTH, STEPS = A::TAPS * DEEP;
    u32 start = aligned_shared();
    int group = __shfl_sync(0xffffffffu, threadIdx.x / 128, 0), self = threadIdx.x % 128, jobs;

    MainLoop(i64 rows) : jobs((rows + CLUSTER * SIDE - 1) / (CLUSTER * SIDE) * ACROSS) {
        if (threadIdx.x == 0) {
            for (int stage = 0; stage < STAGES; stage++) filled(stage).init(1), emptied(stage).init(4 * CLUSTER);
            publish_shared();
        }
        sync_cluster<CLUSTER>();
    }

    u32 stage(int number) const { return start + number * PAIR_BYTES; }
    u32 tile() const { return stage(STAGES + group); }
    Barrier filled(int number) const { return {stage(STAGES + 2) + 8 * number}; }
    Barrier emptied(int number) const { return filled(STAGES + number); }

    // A block's tiles are numbered by turns.
    int job(int turn) const { return blockIdx.x / CLUSTER + turn * (gridDim.x / CLUSTER); }
    bool has(int turn) const { return job(turn) < jobs; }
    int row(int turn) const { return (job(turn) / ACROSS * CLUSTER + blockIdx.x % CLUSTER) * SIDE; }
    int column(int turn) const { return job(turn) % ACROSS * SIDE; }

    void load(const TensorMap& a, const TensorMap& b) const {
        for (int turn = 0, count = 0; self == 0 && has(turn); turn++) {
            const A rows(row(turn));
            for (int step = 0; step < STEPS; step++, count++) {
                int at = count % STAGES, tap = step / DEEP, inner = step % DEEP * DEPTH;
                emptied(at).wait(count / STAGES % 2 ^ 1);
                filled(at).arrive_expecting(PAIR_BYTES);
                rows.load(stage(at), a, tap, inner, filled(at));
                UNROLL for (int half = 0; half < 2; half++) {
                    if (half % CLUSTER != blockIdx.x % CLUSTER) continue;
                    u32 to = stage(at) + BOX_BYTES + half * (BOX_BYTES / 2);
                    int first = column(turn) + 64 * half;
                    if (B_BY_ROWS) multicast_box<CLUSTER>(to, b, inner, (A::TAPS - 1 - tap) * COLUMNS + first, filled(at));
                    else multicast_box<CLUSTER>(to, b, first, tap * INNER + inner, filled(at));
                }
            }
        }
    }

    // Leaves the tile, with its bias, in shared memory. Each warp has 16 rows of each half, and reads only those.
    void multiply_tile(int turn, const T* bias) const {
        Vec<float, 64> sums[2] = {};
        if (turn) sync_named(TURN + group, 256);
        _Pragma("unroll 1") for (int step = 0; step < STEPS; step++) {
            int count = turn * STEPS + step, at = count % STAGES;
            filled(at).wait(count / STAGES % 2);
            pin(sums[0]), pin(sums[1]);
            wgmma_fence();
            UNROLL for (int slice = 0; slice < DEPTH / 16; slice++) {
                u32 left = stage(at) + 32 * slice, right = stage(at) + BOX_BYTES;
                u64 b_slice = B_BY_ROWS ? operand_at(right + 16 * 128 * slice, BOX_BYTES / 2) : operand_at(right + 32 * slice);
                multiply<T, false, B_BY_ROWS>(sums[0], operand_at(left), b_slice, step || slice);
                multiply<T, false, B_BY_ROWS>(sums[1], operand_at(left + BOX_BYTES / 2), b_slice, step || slice);
            }
            wgmma_commit();
            wgmma_wait<1>();
            if (step) release(count - 1);
        }
        if (has(turn + 1)) arrive_named(TURN + 1 - group, 256);
        wgmma_wait<0>();
        pin(sums[0]), pin(sums[1]);
        release(turn * STEPS + STEPS - 1);

        int lane = self % 32;
        UNROLL for (int run = 0; run < 16; run++) {  // of 8 columns
            int own = column(turn) + 8 * run + lane % 4 * 2;
            Vec<float, 2> added = bias ? ::load<2>(bias + (COLUMNS % SIDE == 0 || own < COLUMNS ? own : 0)) : Vec<float, 2>{};
            Vec<u32, 4> quarters;
            UNROLL for (int i = 0; i < 4; i++) {
                const float* two = &sums[i / 2][4 * run + i % 2 * 2];
                quarters[i] = narrow_pair<T>(two[0] + added[0], two[1] + added[1]);
            }
            store_quarters_at<false>(run_at(lane / 16 * 64 + self / 32 * 16 + lane % 16, run), quarters);
        }
        __syncwarp();
    }

    u32 run_at(int row, int run) const { return swizzled(tile() + run / 8 * BOX_BYTES, row, run % 8); }

  private:
    void release(int count) const {
        if (self % 32 < CLUSTER) emptied(count % STAGES).template arrive_in<CLUSTER>(self % 32);
    }
};

// What `Tile` is to other generated kernels: a thread has 8 columns of 16 rows, which are its own warp's.
template <typename T, typename Index, int COLUMNS, typename Main> struct EpilogueTile {
    static constexpr int ROWS = 16;
    const Main& main;
    Index rows, top, first_column;
    bool inside, is_top;

    EpilogueTile(const Main& main, int turn, Index rows)
        : main(main), rows(rows), top(main.row(turn)), first_column(main.column(turn) + main.self % 16 * 8),
          inside(COLUMNS % SIDE == 0 || first_column < COLUMNS), is_top(main.self < 16 && top < rows) {
        if (!inside) first_column = 0;
    }

    template <typename Visit> void each(Visit visit) const { visit(0, first_column); }

    int row_in_tile(int nth) const { return nth / 8 * 64 + main.self / 32 * 16 + nth % 8 * 2 + main.self % 32 / 16; }
    Index row(int nth) const { return top + row_in_tile(nth) < rows ? top + row_in_tile(nth) : rows - 1; }
    bool is_live(int nth) const { return inside && top + row_in_tile(nth) < rows; }
    Packed<T, 8> result(int nth) const { return shared_at<Packed<T, 8>>(main.run_at(row_in_tile(nth), main.self % 16)); }

    // Each warp leaves its share in its own rows of the tile, which it is done with.
    template <typename How> Vec<float, 8> down(Vec<float, 8> values) const {
        auto share = [&](int warp) -> Vec<float, 8>& { return shared_at<Vec<float, 8>>(main.tile() + warp * 16 * 128 + main.self % 16 * 32); };
        UNROLL for (int i = 0; i < 8; i++) values[i] = How::of(values[i], __shfl_xor_sync(0xffffffffu, values[i], 16));
        if (main.self % 32 < 16) share(main.self / 32) = values;
        sync_named(GROUP + main.group, 128);
        UNROLL for (int warp = 1; warp < 4; warp++) {
            UNROLL for (int i = 0; i < 8; i++) values[i] = main.self < 16 ? How::of(values[i], share(warp)[i]) : 0;
        }
        sync_named(GROUP + main.group, 128);
        return values;
    }

    i64 place_of_part(Index column) const { return i64(top / SIDE) * COLUMNS + column; }
};
