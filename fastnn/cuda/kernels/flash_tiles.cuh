// Flash attention's tiles of 64 positions, and two engines that move and multiply them.
//
// WGMMA and mma.sync spread a result over a warpgroup's registers in the same way, and both can read the
// 128-byte swizzle, so nothing outside this file differs between Hopper and other cards.
#pragma once
#include <hopper.cuh>  // by the search path, where the emulator puts its own first
#include "heads.cuh"
#include "tiles.cuh"

constexpr int SIDE = 64, BOX_BYTES = SIDE * 128;

// 64 rows over a warpgroup's registers: as float32 sums, and as 16-bit slices of 16 columns.
using Square = Vec<float, 32>;
using Strip = Vec<float, 8>;
template <int COUNT> using Slices = Vec<Vec<u32, 4>, COUNT>;

// The shuffle tells the compiler that a warp's lanes agree.
template <typename Form> inline int warpgroup() {
    return Form::GROUPS == 1 ? 0 : __shfl_sync(0xffffffffu, threadIdx.x / 128, 0);
}

inline int first_row_of_warp() { return threadIdx.x % 128 / 32 * 16; }
inline int row_in_square(int element) { return first_row_of_warp() + row_of(element); }
inline int which_row(int element) { return element / 2 % 2; }  // of a thread's two
inline int past_first(int element) { return element / 4 * 8 + element % 2; }  // columns, from the thread's first

template <typename T, int COUNT> inline auto sliced(const Vec<float, COUNT>& sums) {
    Slices<COUNT / 8> slices;
    UNROLL for (int i = 0; i < COUNT / 2; i++) slices[i / 4][i % 4] = narrow_pair<T>(sums[2 * i], sums[2 * i + 1]);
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
    u32 lane_row(int first_row, int slice) const { return run_at(first_row + lane() % 16, 2 * slice + lane() / 16); }

    // On Hopper. A warp writes its own rows of a box.
    template <int COUNT> void put(const Slices<COUNT>& slices, int box = 0) const {
        UNROLL for (int slice = 4 * box; slice < min(4 * box + COUNT, SLICES); slice++) {
            store_quarters_at<false>(lane_row(first_row_of_warp(), slice), slices[slice % 4]);
        }
    }
    void put(const RowSums<WIDTH>& sums) const {
        UNROLL for (int box = 0; box < BOXES; box++) put(sliced<T>(sums.squares[box]), box);
    }
};

// An array, for either engine.
struct Operand {
    TensorMap map;
    Heads heads;
    int length;
};

// An engine's `load` starts copies into a slot, and `await` waits for that slot's nth load. Once all threads have
// finished with a slot, and have since passed `await` and `release`, it may be loaded again.

// TMA and WGMMA.
template <int THREADS> struct Hopper {
    u32 barriers;

    Hopper(u32 barriers, int slots) : barriers(barriers) {
        if (threadIdx.x == 0) {
            for (int slot = 0; slot < slots; slot++) filled(slot).init(1);
            publish_shared();
        }
        __syncthreads();
    }

    struct Copier {
        Barrier filled;

        template <typename T, int WIDTH>
        void rows(Rows<T, WIDTH> to, const Operand& from, int sample, int head, int tile) const {
            UNROLL for (int box = 0; box < to.BOXES; box++) {
                load_box(to.start + box * BOX_BYTES, from.map, {sample, head, SIDE * tile, 64 * box}, filled);
            }
        }
        void bytes(u32 to, const void* from, int count) const { load_bytes(to, from, count, filled); }
    };

    Barrier filled(int slot) const { return {barriers + 8 * slot}; }
    template <typename Copy> void load(int slot, int bytes, Copy copy) const {
        if (threadIdx.x == 0) filled(slot).arrive_expecting(bytes), copy(Copier{filled(slot)});
    }
    void await(int slot, int nth) const { filled(slot).wait(nth % 2); }
    static void release() { __syncthreads(); }
    static void sync_group() { THREADS == 128 ? __syncthreads() : sync_named(1 + threadIdx.x / 128, 128); }

    // Sums go out through `via`.
    template <typename T, int WIDTH>
    static void store(const RowSums<WIDTH>& sums, Rows<T, WIDTH> via, const Operand& to, int sample, int head,
                      int tile) {
        via.put(sums), publish_shared(), sync_group();
        send(via, to, sample, head, tile);
    }
    template <typename T, int WIDTH> static void send(Rows<T, WIDTH> from, const Operand& to, int sample, int head, int tile) {
        UNROLL for (int box = 0; box < from.BOXES; box++) {
            if (threadIdx.x % 128 == 0) store_box(to.map, {sample, head, SIDE * tile, 64 * box}, from.start + box * BOX_BYTES);
        }
    }
    static void finish() { wait_until_stores_have_read(); }

    // Starts sums = own × theirsᵀ. `own` cannot stay in registers: see `multiply`.
    template <typename T, int WIDTH, int COUNT>
    static void start_dots(Vec<float, COUNT>& sums, Rows<T, WIDTH> own, Rows<T, WIDTH> theirs) {
        wgmma_fence();
        UNROLL for (int slice = 0; slice < own.SLICES; slice++) {
            int offset = slice / 4 * BOX_BYTES + slice % 4 * 32;
            multiply<T, false, false>(sums, advanced(operand_at(own.start), offset),
                                      advanced(operand_at(theirs.start), offset), slice);
        }
        wgmma_commit();
    }

    // Starts sums += weights × theirs.
    template <typename T, int WIDTH, int COUNT>
    static void start_adding(RowSums<WIDTH>& sums, const Slices<COUNT>& weights, Rows<T, WIDTH> theirs) {
        wgmma_fence();
        UNROLL for (int slice = 0; slice < COUNT; slice++) {
            UNROLL for (int box = 0; box < theirs.BOXES; box++) {
                u64 operand = advanced(operand_at(theirs.start), box * BOX_BYTES + slice * 16 * 128);
                multiply<T, true>(sums.squares[box], weights[slice], operand, true);
            }
        }
        wgmma_commit();
    }

    // Until all but the last PENDING of those are done.
    template <int PENDING> static void wait() { wgmma_wait<PENDING>(); }
};

// cp.async and mma.sync.
template <int THREADS> struct Ampere {
    Ampere(u32, int) {}

    struct Copier {
        // What lies past the array's end, or in the rest of the last slice, becomes zeros.
        template <typename T, int WIDTH>
        void rows(Rows<T, WIDTH> to, const Operand& from, int sample, int head, int tile) const {
            int first = threadIdx.x / 8, run = threadIdx.x % 8, left = from.length - SIDE * tile - first;
            const T* source = from.heads.row<T>(sample, head, SIDE * tile + first) + 8 * run;
            UNROLL for (int row = 0; row < SIDE; row += THREADS / 8, source += THREADS / 8 * from.heads.row_stride) {
                UNROLL for (int box = 0; box < to.BOXES; box++) {
                    if (8 * box + run >= 2 * to.SLICES) continue;
                    u32 place = to.run_at(first, run) + box * BOX_BYTES + 128 * row;
                    start_copy(&shared_at<u8>(place), source + 64 * box, row < left && 64 * box + 8 * run < WIDTH);
                }
            }
        }
        void bytes(u32 to, const void* from, int count) const {
            int own = 16 * threadIdx.x;
            if (own < count) start_copy(&shared_at<u8>(to + own), static_cast<const u8*>(from) + own, true);
        }
    };

    template <typename Copy> void load(int, int, Copy copy) const { copy(Copier{}); }
    void await(int, int) const { finish_copies(), __syncthreads(); }
    static void release() {}

    // A warp's rows go out through their place in `via`, so that global stores are 16 bytes wide.
    template <typename T, int WIDTH>
    static void store(const RowSums<WIDTH>& sums, Rows<T, WIDTH> via, const Operand& to, int sample, int head,
                      int tile) {
        UNROLL for (int i = 0; i < WIDTH / 2; i += 2) {
            const Square& square = sums.squares[i / 32];
            shared_at<u32>(via.run_at(row_in_square(i), i / 4) + lane() % 4 * 4) =
                narrow_pair<T>(square[i % 32], square[i % 32 + 1]);
        }
        __syncwarp();
        T* rows = to.heads.row<T>(sample, head, SIDE * tile);
        UNROLL for (u32 first = 0; first < 2 * WIDTH; first += 32) {
            int row = first_row_of_warp() + (first + lane()) / (WIDTH / 8), run = (first + lane()) % (WIDTH / 8);
            if (first + lane() >= 2 * WIDTH || SIDE * tile + row >= to.length) continue;
            *reinterpret_cast<Packed<T, 8>*>(rows + row * to.heads.row_stride + 8 * run) =
                shared_at<Packed<T, 8>>(via.run_at(row, run));
        }
    }
    static void finish() {}

    template <typename T, int WIDTH> static Tile tile_of(Rows<T, WIDTH> rows, int first_row, int slice) {
        Tile tile;
        load_quarters<false>(tile.quarters, &shared_at<u8>(rows.lane_row(first_row, slice)));
        return tile;
    }

    template <typename T, int COUNT> static void add(Vec<float, COUNT>& sums, int slice, const u32* a, const Tile& b) {
        multiply_16x8<T>(&sums[8 * slice], a, b.quarters[0], b.quarters[2]);
        multiply_16x8<T>(&sums[8 * slice + 4], a, b.quarters[1], b.quarters[3]);
    }

    template <typename T, int WIDTH, int COUNT>
    static void start_dots(Vec<float, COUNT>& sums, Rows<T, WIDTH> own, Rows<T, WIDTH> theirs) {
        sums = {};
        UNROLL for (int slice = 0; slice < own.SLICES; slice++) {
            Tile a = tile_of(own, first_row_of_warp(), slice);
            UNROLL for (int i = 0; i < COUNT / 8; i++) add<T>(sums, i, a.quarters, tile_of(theirs, 16 * i, slice));
        }
    }

    template <typename T, int WIDTH, int COUNT>
    static void start_adding(RowSums<WIDTH>& sums, const Slices<COUNT>& weights, Rows<T, WIDTH> theirs) {
        UNROLL for (int i = 0; i < COUNT; i++) {
            UNROLL for (int slice = 0; slice < theirs.SLICES; slice++) {
                add<T>(sums.squares[slice / 4], slice % 4, weights[i].at,
                       transposed_tile(&shared_at<u8>(theirs.lane_row(16 * i, slice))));
            }
        }
    }

    template <int PENDING> static void wait() {}
};
