// out = x @ weightᵀ + bias for a few rows of x, as in decoding, where reading the weights is all the cost.
//
// A block takes 16 outputs, and its warps share the inner axis. The weights go from global memory straight into the
// tensor cores' registers. The rows of x are the 8 columns of their tile, which never mix: a row's result is the same
// to the bit in any batch, which cuBLASLt, picking kernels by shape, does not give.
#include "tiles.cuh"

constexpr int STEP = 64;  // inner elements that a warp takes at a time: a 128-byte line of each weight row

// For values that are read once: they leave the L1 cache to x.
template <typename T> inline Packed<T, 8> fetch_once(const T* from) {
#ifdef __CUDA_ARCH__
    Packed<T, 8> run;
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(run.words[0]), "=r"(run.words[1]), "=r"(run.words[2]), "=r"(run.words[3]) : "l"(from));
    return run;
#else
    return fetch<8>(from);
#endif
}

// At 64 registers a thread, the blocks of a layer with 8,192 outputs all run at once on 132 multiprocessors.
template <typename T, int INNER, int WARPS, int TILES>
__global__ void __launch_bounds__(32 * WARPS, TILES > 1 ? 1 : 32 / WARPS) skinny_gemm(
    const T* x, const T* weight, const T* bias, T* out, int rows, int outputs) {
    int first = 16 * blockIdx.x, warp = threadIdx.y, thread = 32 * warp + lane();
    auto weight_row = [&](int row) { return weight + i64(min(first + row, outputs - 1)) * INNER; };

    // A sum over the inner axis may take it in any order, so each lane loads 8 neighbours from both operands.
    const T *upper = weight_row(lane() / 4), *lower = weight_row(lane() / 4 + 8);
    float sums[TILES][4] = {};
    _Pragma("unroll (TILES > 1 ? 2 : 4)") for (int round = 0; round < INNER; round += WARPS * STEP) {
        int start = round + warp * STEP;
        if (INNER % (WARPS * STEP) && start >= INNER) break;
        UNROLL for (int half = 0; half < 2; half++) {
            int at = start + half * STEP / 2 + lane() % 4 * 8;
            auto top = fetch_once(upper + at), bottom = fetch_once(lower + at);
            UNROLL for (int tile = 0; tile < TILES; tile++) {
                auto column = fetch<8>(x + i64(min(8 * tile + lane() / 4, rows - 1)) * INNER + at);
                UNROLL for (int i = 0; i < 4; i += 2) {
                    u32 quarters[4] = {top.words[i], bottom.words[i], top.words[i + 1], bottom.words[i + 1]};
                    multiply_16x8<T>(sums[tile], quarters, column.words[i], column.words[i + 1]);
                }
            }
        }
    }

    __shared__ float parts[WARPS][8 * TILES][16];
    UNROLL for (int i = 0; i < 4 * TILES; i++) parts[warp][i / 4 * 8 + column_of(i % 4)][row_of(i % 4)] = sums[i / 4][i % 4];
    __syncthreads();
    int output = first + thread % 16;
    for (int row = thread / 16; row < rows && output < outputs; row += 2 * WARPS) {
        float total = bias ? widen(bias[output]) : 0;
        UNROLL for (int part = 0; part < WARPS; part++) total += parts[part][row][thread % 16];
        out[i64(row) * outputs + output] = narrow<T>(total);
    }
}
