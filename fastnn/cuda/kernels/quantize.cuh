// Conversion to FP8 by tiles of 128 × 128, each written as it is and, through shared memory, transposed.
#pragma once
#include "common.cuh"

constexpr int SIDE = 128, GROUPS = SIDE / 8;  // a block is GROUPS × GROUPS threads, and each takes 8 bytes at a time

#ifdef __CUDA_ARCH__  // the tests' emulator has its own
template <int EXPONENT_BITS> inline u16 narrow_fp8_pair(float low, float high) {
    u16 pair;
    if constexpr (EXPONENT_BITS == 4) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}
#endif

struct alignas(8) Bytes { u32 words[2]; };

// Of 4 × 4 bytes.
inline Vec<u32, 4> transposed_bytes(u32 a, u32 b, u32 c, u32 d) {
    u32 ab[] = {__byte_perm(a, b, 0x5140), __byte_perm(a, b, 0x7362)};
    u32 cd[] = {__byte_perm(c, d, 0x5140), __byte_perm(c, d, 0x7362)};
    return {__byte_perm(ab[0], cd[0], 0x5410), __byte_perm(ab[0], cd[0], 0x7632),
            __byte_perm(ab[1], cd[1], 0x5410), __byte_perm(ab[1], cd[1], 0x7632)};
}

struct Scales {
    float* result;
    float* guess;  // the last run's result
    u32* shares;   // each block's largest magnitude, and then the guess that was tried
};

// The first launch converts with the guess, and finds the largest magnitude. The second works out the true scale from
// that, and ends at once if the guess was right. Magnitudes are compared as integers, which puts NaN on top.
// The matrix is BANDS bands of WIDTH columns, and a block takes the same columns of each.
template <int EXPONENT_BITS, int STRIDE, int LEAST_EXPONENT, int BANDS, i64 WIDTH> struct Quantizer {
    float multiplier;
    u32 largest = 0;

    bool take_guess(Scales scales) {
        float guess = *scales.guess;
        if (blockIdx.x + thread() == 0) scales.shares[gridDim.x] = __float_as_uint(guess);
        multiplier = 1 / guess;
        return true;
    }

    template <typename Tile> void leave_largest(const Tile& tile, Scales scales) {
        largest = tile.template whole<Max>(largest);
        if (thread() == 0) scales.shares[blockIdx.x] = largest;
    }

    template <typename Tile> bool must_repeat(const Tile& tile, Scales scales) {
        __shared__ float scale;
        u32 tried = scales.shares[gridDim.x];
        for (u32 block = thread(); block < gridDim.x; block += GROUPS * GROUPS) largest = max(largest, scales.shares[block]);
        largest = tile.template whole<Max>(largest);
        if (thread() == 0) scale = scale_for(largest);
        if (blockIdx.x + thread() == 0) *scales.result = *scales.guess = scale;
        __syncthreads();
        multiplier = 1 / scale;
        return __float_as_uint(scale) != tried;
    }

    // This thread's columns of row `nth` of the tile.
    template <typename R> void put(int band, int nth, bool live, u8* to, const Vec<R, 8>& values) {
        Bytes bytes = {};
        UNROLL for (int i = 0; i < 8; i += 2) {
            float low = values[i], high = values[i + 1];
            largest = max(largest, max(__float_as_uint(low) & 0x7fffffffu, __float_as_uint(high) & 0x7fffffffu));
            bytes.words[i / 4] |= u32(narrow_fp8_pair<EXPONENT_BITS>(low * multiplier, high * multiplier)) << i % 4 * 8;
        }
        if (live) *reinterpret_cast<Bytes*>(to) = bytes;
        held(band, nth, threadIdx.x) = live ? bytes : Bytes{};
    }

    // Each thread turns 8 × 8 bytes over. Half a warp writes 128 neighbouring bytes.
    void write_transposed(u8* to, i64 top, i64 rows, i64 left) {
        i64 length = (rows + 15) / 16 * 16, row = top + 8 * threadIdx.x, column = left + 8 * threadIdx.y;
        __syncthreads();
        UNROLL for (int band = 0; band < BANDS; band++) {
            Bytes in[8];
            UNROLL for (int i = 0; i < 8; i++) in[i] = held(band, 8 * threadIdx.x + i, threadIdx.y);
            UNROLL for (int half = 0; half < 2; half++) {
                auto upper = transposed_bytes(in[0].words[half], in[1].words[half], in[2].words[half], in[3].words[half]);
                auto lower = transposed_bytes(in[4].words[half], in[5].words[half], in[6].words[half], in[7].words[half]);
                u8* first = to + (band * WIDTH + column + 4 * half) * length + row;
                UNROLL for (int i = 0; i < 4; i++) {
                    if (row < length && column < WIDTH) *reinterpret_cast<Bytes*>(first + i * length) = {upper[i], lower[i]};
                }
            }
        }
        __syncthreads();
    }

  private:
    static u32 thread() { return threadIdx.y * GROUPS + threadIdx.x; }

    // Swizzled, so that neither a row nor a column of groups shares a bank.
    static Bytes& held(int band, int row, int group) {
        __shared__ Bytes tiles[BANDS][SIDE][GROUPS];
        return tiles[band][row][group ^ row / 8];
    }

    // As `scale_for` in core/fp8.py. Each format's largest value is 1.75 × 2^TOP, and a fraction over that carries.
    static float scale_for(u32 magnitude) {
        constexpr int TOP = EXPONENT_BITS == 4 ? 8 : 15;
        if (magnitude >= 0x7f800000u) return __uint_as_float(0x7fc00000u);
        int above_least = max(int((magnitude + 0x1fffff) >> 23) - 127 - TOP - LEAST_EXPONENT, 0);
        return __uint_as_float(u32((above_least + STRIDE - 1) / STRIDE * STRIDE + LEAST_EXPONENT + 127) << 23);
    }
};
