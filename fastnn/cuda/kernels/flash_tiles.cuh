// Flash attention's GEMMs, on tiles of 64 positions: by WGMMA on Hopper, and by mma.sync on other cards.
//
// The two instructions spread a result over a warpgroup's registers in the same way, and both can read the
// 128-byte swizzle, so nothing outside this file differs between them.
#pragma once
#include <hopper.cuh>  // by the search path, where the emulator puts its own first
#include "tiles.cuh"

constexpr int SIDE = 64, BOX_BYTES = SIDE * 128;

// A 64 × 64 matrix over a warpgroup's registers: as float32 sums, and as four 16-bit slices of 16 columns.
using Square = Vec<float, 32>;
using Slices = Vec<Vec<u32, 4>, 4>;

inline int warpgroup() { return threadIdx.x / 128; }
inline int first_row_of_warp() { return threadIdx.x % 128 / 32 * 16; }
inline int row_in_square(int element) { return first_row_of_warp() + row_of(element); }
inline int which_row(int element) { return element / 2 % 2; }  // of a thread's two

template <typename T> inline Slices sliced(const Square& sums) {
    Slices slices;
    UNROLL for (int i = 0; i < 16; i++) slices[i / 4][i % 4] = narrow_pair<T>(sums[2 * i], sums[2 * i + 1]);
    return slices;
}

// 64 rows of sums in registers.
template <int WIDTH> struct RowSums {
    Square squares[(WIDTH + 63) / 64] = {};

    void scale_rows(Vec<float, 2> factors) {
        UNROLL for (int i = 0; i < WIDTH / 2; i++) squares[i / 32][i % 32] *= factors[which_row(i)];
    }
    void pin_all() {
        UNROLL for (Square& square : squares) pin(square);
    }
};

// 64 rows in shared memory, as swizzled boxes of 64 columns.
template <typename T, int WIDTH> struct Rows {
    static constexpr int BOXES = (WIDTH + 63) / 64, SLICES = (WIDTH + 15) / 16, BYTES = BOXES * BOX_BYTES;
    u32 start;

    u32 run_at(int row, int run) const { return swizzled(start + run / 8 * BOX_BYTES, row, run % 8); }
    const void* lane_row(int first_row, int slice) const {
        return &shared_at<u8>(run_at(first_row + lane() % 16, 2 * slice + lane() / 16));
    }
    Tile tile(int first_row, int slice) const {
        Tile result;
        load_quarters<false>(result.quarters, lane_row(first_row, slice));
        return result;
    }

    // By THREADS neighbours. Rows from `count` on become zeros, as does the rest of the last slice.
    template <int THREADS> void start_fill(const T* from, int row_stride, int count) const {
        int first = threadIdx.x % THREADS / 8, run = threadIdx.x % 8;
        from += first * row_stride + 8 * run;
        UNROLL for (int box = 0; box < BOXES; box++) {
            if (8 * box + run >= 2 * SLICES) continue;
            UNROLL for (int row = 0; row < SIDE; row += THREADS / 8) {
                u32 to = run_at(first, run) + box * BOX_BYTES + 128 * row;
                start_copy(&shared_at<u8>(to), from + row * row_stride + 64 * box, first + row < count && 64 * box + 8 * run < WIDTH);
            }
        }
    }

    // A warp's rows go out through their place here, so that global stores are 16 bytes wide.
    void send(const RowSums<WIDTH>& sums, T* to, int row_stride, int count) const {
        UNROLL for (int i = 0; i < WIDTH / 2; i += 2) {
            const Square& square = sums.squares[i / 32];
            shared_at<u32>(run_at(row_in_square(i), i / 4) + lane() % 4 * 4) = narrow_pair<T>(square[i % 32], square[i % 32 + 1]);
        }
        __syncwarp();
        UNROLL for (int first = 0; first < 2 * WIDTH; first += 32) {
            int row = first_row_of_warp() + (first + lane()) / (WIDTH / 8), run = (first + lane()) % (WIDTH / 8);
            if (first + lane() >= 2 * WIDTH || row >= count) continue;
            *reinterpret_cast<Packed<T, 8>*>(to + row * row_stride + 8 * run) = shared_at<Packed<T, 8>>(run_at(row, run));
        }
    }
};

struct Wgmma {
    // Starts sums = own × theirsᵀ. `own` cannot stay in registers: see `multiply`.
    template <typename T, int WIDTH> static void start_dots(Square& sums, Rows<T, WIDTH> own, Rows<T, WIDTH> theirs) {
        begin_products();
        UNROLL for (int slice = 0; slice < own.SLICES; slice++) {
            int offset = slice / 4 * BOX_BYTES + slice % 4 * 32;
            multiply<T, false, false>(sums, advanced(operand_at(own.start), offset), advanced(operand_at(theirs.start), offset), slice);
        }
        commit_products();
    }

    // Starts sums += weights × theirs.
    template <typename T, int WIDTH> static void start_adding(RowSums<WIDTH>& sums, const Slices& weights, Rows<T, WIDTH> theirs) {
        sums.pin_all();
        begin_products();
        UNROLL for (int slice = 0; slice < 4; slice++) {
            UNROLL for (int box = 0; box < theirs.BOXES; box++) {
                u64 operand = advanced(operand_at(theirs.start), box * BOX_BYTES + slice * 16 * 128);
                multiply<T, true>(sums.squares[box], weights[slice], operand, true);
            }
        }
        commit_products();
    }

    // Until all but the last PENDING of those are done.
    template <int PENDING> static void wait() { wait_for_products<PENDING>(); }
    static void publish() { publish_shared(); }
};

struct MmaSync {
    template <typename T> static void add(Square& sums, int slice, const u32* a, const Tile& b) {
        multiply_16x8<T>(&sums[8 * slice], a, b.quarters[0], b.quarters[2]);
        multiply_16x8<T>(&sums[8 * slice + 4], a, b.quarters[1], b.quarters[3]);
    }

    template <typename T, int WIDTH> static void start_dots(Square& sums, Rows<T, WIDTH> own, Rows<T, WIDTH> theirs) {
        sums = {};
        UNROLL for (int slice = 0; slice < own.SLICES; slice++) {
            Tile a = own.tile(first_row_of_warp(), slice);
            UNROLL for (int i = 0; i < 4; i++) add<T>(sums, i, a.quarters, theirs.tile(16 * i, slice));
        }
    }

    template <typename T, int WIDTH> static void start_adding(RowSums<WIDTH>& sums, const Slices& weights, Rows<T, WIDTH> theirs) {
        UNROLL for (int i = 0; i < 4; i++) {
            UNROLL for (int slice = 0; slice < theirs.SLICES; slice++) {
                add<T>(sums.squares[slice / 4], slice % 4, weights[i].at, transposed_tile(theirs.lane_row(16 * i, slice)));
            }
        }
    }

    template <int PENDING> static void wait() {}
    static void publish() {}
};
