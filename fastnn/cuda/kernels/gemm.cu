// The template of a GEMM with a generated epilogue: the holes are those of `fused.cu`, and `gemm.cuh` is the main loop.
#include "hopper.cuh"
#include "gemm.cuh"

${functions}
__global__ void __launch_bounds__(384, 1) ${cluster} gemm(
    const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const ${element}* bias, ${parameters}) {
    using Index = ${index};
    using Offset = ${offset};
    using Main = MainLoop<${element}, ${main}>;
    constexpr int BATCH = ${batch};  // rows that a thread fetches at once, a batch ahead of their use
    constexpr Index outer = 0;
    const Main main(rows);
    if (main.group == 2) {
        give_up_registers<40>();
        main.load(a, b);
    } else {
        take_registers<232>();
        struct Inputs {
${inputs}
        };
        for (int turn = main.group; main.has(turn); turn += 2) {
            const EpilogueTile<${element}, Index, ${columns}, Main> tile(main, turn, rows);
            Inputs next[BATCH];
            auto read_from = [&](int first) {
                UNROLL for (int nth = 0; nth < BATCH; nth++) {
                    Index row = tile.row(first + nth);
                    Inputs& in = next[nth];
${loads}
                }
            };
            // These arrive, in registers or in the L2 cache, while the tensor cores work.
            read_from(0);
            UNROLL for (int nth = BATCH; nth < tile.ROWS; nth++) {
                Index row = tile.row(nth), column = tile.first_column;
${prefetches}
            }
            main.multiply_tile(turn, bias);
${constants}
            // Unrolled, this would outgrow the instruction cache: with so few warps, nothing hides a miss there.
            _Pragma("unroll 1") for (int first = 0; first < tile.ROWS; first += BATCH) {
                Inputs held[BATCH];
                Packed<${element}, 8> results[BATCH];
                UNROLL for (int nth = 0; nth < BATCH; nth++) held[nth] = next[nth], results[nth] = tile.result(first + nth);
                if (first + BATCH < tile.ROWS) read_from(first + BATCH);
                UNROLL for (int nth = 0; nth < BATCH; nth++) {
                    Index row = tile.row(first + nth);
                    bool live = tile.is_live(first + nth);
                    Inputs& in = held[nth];
${passes}
                }
            }
${results}
            __syncwarp();
        }
    }
    sync_cluster<${blocks}>();  // no block may leave while another can still signal it
}
