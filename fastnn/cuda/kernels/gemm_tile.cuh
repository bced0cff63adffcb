// What `Tile` is to other generated kernels, for a GEMM's prologue and epilogue: WIDTH columns of some rows of a matrix,
// with their values in shared memory. A warp has a quarter of the rows, and a thread 8 columns of some of those.
#pragma once
#include "fused.cuh"
#include "gemm.cuh"

template <typename T, typename Places, int COLUMNS, int WIDTH, int SPREAD = 1, bool WHOLE = COLUMNS % WIDTH == 0>
struct GemmTile {
    static constexpr int LANES = WIDTH / 8, APART = 32 / LANES, WARP_ROWS = Places::COUNT / 4, ROWS = WARP_ROWS / APART;
    static constexpr int BOX = Places::COUNT * 128;  // bytes
    Places places;
    u32 boxes, first_column, self = threadIdx.x % 128, reductions = 0;
    bool inside, stores, is_top = self < LANES;

    GemmTile(u32 boxes, Places places, int left, bool stores = true)
        : places(places), boxes(boxes), first_column(left + threadIdx.x % LANES * 8),
          inside(WHOLE || first_column < COLUMNS), stores(stores) {
        if (!inside) first_column = 0;
    }

    template <typename Visit> void each(Visit visit) const { visit(0, first_column); }

    u32 row_in_tile(int nth) const { return self / 32 * WARP_ROWS + self % 32 / LANES + nth * APART; }
    u32 row(int nth) const { return places.row(row_in_tile(nth)); }
    bool is_live(int nth) const { return stores && inside && places.has(row_in_tile(nth)); }

    Packed<T, 8>& at(int nth, int band) const {
        return shared_at<Packed<T, 8>>(swizzled(boxes + (band * LANES + self % LANES) / 8 * BOX, row_in_tile(nth), self % 8));
    }

    // For a slice, which counts in the matrix's columns.
    Packed<T, 8> at_column(int nth, u32 column) const {
        return shared_at<Packed<T, 8>>(swizzled(boxes + column % (WIDTH * SPREAD) / 64 * BOX, row_in_tile(nth), column / 8 % 8));
    }

    template <typename R> void put(int nth, const Vec<R, 8>& values) const {
        Packed<T, 8> packed;
        packed.set(values);
        at(nth, 0) = inside ? packed : Packed<T, 8>{};
    }

    // From the tensor cores' registers. A warp writes its own rows.
    template <int COUNT, int HALVES> void put(const Vec<Vec<float, COUNT>, HALVES>& sums) const {
        // The shuffle keeps the addresses from being worked out once, and then held in registers through the main loop.
        u32 start = __shfl_sync(0xffffffffu, boxes, 0);
        UNROLL for (int run = 0; run < COUNT / 4; run += 2 / HALVES) {  // of 8 columns
            Vec<u32, 4> quarters;
            UNROLL for (int i = 0; i < 4; i++) {
                const float* two = &sums[i % HALVES][4 * run + i / HALVES * 2];
                quarters[i] = narrow_pair<T>(two[0], two[1]);
            }
            u32 row = self / 32 * WARP_ROWS + self % WARP_ROWS;
            store_quarters_at<false>(swizzled(start + run / 8 * BOX, row, run % 8 + self % 32 / WARP_ROWS), quarters);
        }
        __syncwarp();
    }

    // The same from transposed sums, of which a warp has 16 columns of every row.
    void put(const Vec<Vec<float, 64>, 1>& sums) const {
        UNROLL for (int first = 0; first < SIDE; first += 16) {
            Vec<u32, 4> quarters;
            const float* eight = &sums[0][first / 2];
            UNROLL for (int i = 0; i < 4; i++) quarters[i] = narrow_pair<T>(eight[2 * i], eight[2 * i + 1]);
            u32 row = first + self % 32 / 16 * 8 + self % 8;
            store_quarters_at<true>(swizzled(boxes, row, self / 32 * 2 + self / 8 % 2), quarters);
        }
        sync_named(GROUP + threadIdx.x / 128, 128);
    }

    // Each warp leaves its share in its own rows, which it is done with: in two places by turns, so one barrier will do.
    template <typename How> Vec<float, 8> down(Vec<float, 8> values) {
        u32 place = boxes + reductions++ % 2 * 1024 + self % LANES * 32;
        __syncwarp();
        UNROLL for (int apart = LANES; apart < 32; apart *= 2) {
            UNROLL for (int i = 0; i < 8; i++) values[i] = How::of(values[i], __shfl_xor_sync(0xffffffffu, values[i], apart));
        }
        if (self % 32 < LANES) shared_at<Vec<float, 8>>(place + self / 32 * WARP_ROWS * 128) = values;
        sync_named(GROUP + threadIdx.x / 128, 128);
        UNROLL for (int warp = 1; is_top && warp < 4; warp++) {
            Vec<float, 8> share = load<8>(&shared_at<float>(place + warp * WARP_ROWS * 128));
            UNROLL for (int i = 0; i < 8; i++) values[i] = How::of(values[i], share[i]);
        }
        return values;
    }

    i64 place_of_part(u32 column) const { return i64(places.number()) * COLUMNS + column; }
};
