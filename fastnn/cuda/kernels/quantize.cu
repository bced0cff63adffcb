// The template of the kernels that convert to FP8 what a fused loop computes. Each is launched twice: see `Quantizer`.
#include "fused.cuh"
#include "quantize.cuh"

${functions}
__global__ void __launch_bounds__(${bounds}) quantize(${parameters}, u8* transposed, Scales scales, bool is_check) {
    using Index = ${index};
    using Offset = ${offset};
    const Tile<Index, ${tile}> tile(rows, parts);
    const Index outer = 0;
    Quantizer<${format}> quantizer;
    if (!(is_check ? quantizer.must_repeat(tile, scales) : quantizer.take_guess(scales))) return;
${totals}
${constants}
    struct Inputs {
${inputs}
    };
    auto read = [&](Index row) {
        Inputs in;
${loads}
        return in;
    };
    auto use = [&](Index row, int nth, bool live, Inputs& in) {
${passes}
    };
    // From the end, where the kernel before it left its results in the L2 cache.
    constexpr int DEPTH = ${depth};
    for (i64 top = (rows - 1) / SIDE * SIDE - tile.part * SIDE; top >= 0; top -= parts * SIDE) {
        _Pragma("unroll 1") for (int first = threadIdx.y; first < SIDE; first += DEPTH * GROUPS) {
            auto row_of = [&](int i) { return min(Index(top + first + i * GROUPS), Index(rows - 1)); };
            Inputs held[DEPTH];
            UNROLL for (int i = 0; i < DEPTH; i++) held[i] = read(row_of(i));
            UNROLL for (int i = 0; i < DEPTH; i++) {
                int nth = first + i * GROUPS;
                use(row_of(i), nth, tile.inside && top + nth < rows, held[i]);
            }
        }
        if (transposed) quantizer.write_transposed(transposed, top, rows, blockIdx.x % u32(tile.TILES) * SIDE);
    }
    if (is_check) return;
    quantizer.leave_largest(tile, scales);
${results}
}
