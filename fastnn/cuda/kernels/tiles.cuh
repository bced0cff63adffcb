// 16 × 16 tiles on a warp's tensor cores (Ampere and newer), and their way in and out of shared memory.
#pragma once
#include "common.cuh"

// 16-bit values, as four 8 × 8 quarters: top left, bottom left, top right, bottom right.
struct Tile { u32 quarters[4]; };

// float32 sums. A lane holds 8 of the 256; `row_of` and `column_of` say which.
using Sums = Vec<float, 8>;

inline int lane() { return threadIdx.x % 32; }
inline int row_of(int element) { return lane() / 4 + (element & 2) * 4; }
inline int column_of(int element) { return lane() % 4 * 2 + element % 2 + element / 4 * 8; }

#ifdef __CUDA_ARCH__  // the tests' emulator has its own
inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Each lane points at one row of 8 values: lanes 0 to 7 at those of the first quarter, and so on.
template <bool TRANSPOSED> inline void load_quarters(u32* to, const void* row) {
#define LOAD(FORM)                                                                      \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory")
    if constexpr (TRANSPOSED) LOAD(".trans");
    else LOAD("");
#undef LOAD
}

template <typename T> inline void multiply_16x8(float* sums, const u32* a, u32 b0, u32 b1) {
#define MULTIPLY(TYPE)                                                                                    \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, " \
        "{%0,%1,%2,%3};" : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (same_type<T, bf16>) MULTIPLY("bf16");
    else MULTIPLY("f16");
#undef MULTIPLY
}

// 16 bytes from global to shared memory, past the registers. Only the first `count` are read, and the rest become zeros.
inline void start_copy_of(void* to, const void* from, int count) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(count) : "memory");
}
inline void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

inline void* dynamic_shared() {
    extern __shared__ __align__(16) u8 bytes[];
    return bytes;
}
#endif

inline void start_copy(void* to, const void* from, bool real) { start_copy_of(to, from, real ? 16 : 0); }

inline Tile transposed_tile(const void* row) {
    u32 quarters[4];
    load_quarters<true>(quarters, row);
    return {quarters[0], quarters[2], quarters[1], quarters[3]};
}

// sums += a × bᵀ
template <typename T> inline void multiply(Sums& sums, const Tile& a, const Tile& b) {
    multiply_16x8<T>(&sums[0], a.quarters, b.quarters[0], b.quarters[2]);
    multiply_16x8<T>(&sums[4], a.quarters, b.quarters[1], b.quarters[3]);
}

template <typename T> inline Tile rounded(const Sums& sums) {
    Tile tile;
    UNROLL for (int i = 0; i < 4; i++) tile.quarters[i] = narrow_pair<T>(sums[2 * i], sums[2 * i + 1]);
    return tile;
}

// Over the four lanes that share a row.
template <typename Combine> inline float along_row(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(0xffffffffu, value, 1));
    return combine(value, __shfl_xor_sync(0xffffffffu, value, 2));
}
inline float row_sum(float value) { return along_row(value, [](float a, float b) { return a + b; }); }
inline float row_max(float value) { return along_row(value, [](float a, float b) { return fmax(a, b); }); }

// A matrix in shared memory. Its rows are padded by 16 bytes, which puts a tile's rows in different banks.
template <typename T, int DOWN, int ACROSS> struct SharedTiles {
    static constexpr int ROWS = 16 * DOWN, RUNS = 2 * ACROSS;  // a run is 16 bytes
    alignas(16) T at[ROWS][8 * RUNS + 8];

    const T* lane_row(int down, int across) const { return &at[16 * down + lane() % 16][16 * across + lane() / 16 * 8]; }
    Tile transposed(int down, int across) const { return transposed_tile(lane_row(down, across)); }
    Tile tile(int down, int across) const {
        Tile result;
        load_quarters<false>(result.quarters, lane_row(down, across));
        return result;
    }

    // By the whole block. Rows past `rows` become zeros.
    template <int THREADS> void start_fill(const T* from, i64 row_stride, int rows) {
        UNROLL for (int run = threadIdx.y * 32 + lane(); run < ROWS * RUNS; run += THREADS) {
            int row = run / RUNS, column = run % RUNS * 8;
            start_copy(&at[row][column], from + (row < rows ? row : 0) * row_stride + column, row < rows);
        }
    }

    // A warp's row of tiles goes out through its place here, so that global stores are 16 bytes wide.
    void send(int down, const Sums (&sums)[ACROSS], T* to, i64 row_stride, int rows) {
        __syncwarp();
        UNROLL for (int across = 0; across < ACROSS; across++) {
            Tile tile = rounded<T>(sums[across]);
            UNROLL for (int i = 0; i < 4; i++) {
                *reinterpret_cast<u32*>(&at[16 * down + row_of(2 * i)][16 * across + column_of(2 * i)]) = tile.quarters[i];
            }
        }
        __syncwarp();
        UNROLL for (int i = 0; i < ACROSS; i++) {
            int run = 32 * i + lane(), row = 16 * down + run / RUNS, column = run % RUNS * 8;
            if (row < rows) *reinterpret_cast<Packed<T, 8>*>(to + row * row_stride + column) = fetch<8>(&at[row][column]);
        }
    }
};
