// The template of a GEMM with a generated epilogue: the holes are those of `fused.cu`, and `gemm.cuh` is the main loop.
#include "hopper.cuh"
#include "gemm.cuh"

${functions}
__global__ void __launch_bounds__(384, 1) ${cluster} gemm(
    const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const ${element}* bias, ${parameters}) {
    using Index = ${index};
    using Offset = ${offset};
    using Main = MainLoop<${element}, ${main}>;
    constexpr int AHEAD = ${ahead};  // rows of the epilogue's other inputs that a thread fetches at once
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
            Inputs held[AHEAD];
            auto read_from = [&](int first) {
                UNROLL for (int nth = 0; nth < AHEAD; nth++) {
                    Index row = tile.row(first + nth);
                    Inputs& in = held[nth];
${loads}
                }
            };
            read_from(0);  // these arrive while the tensor cores work
            main.multiply_tile(turn, bias);
${constants}
            UNROLL for (int nth = 0; nth < tile.ROWS; nth++) {
                if (nth && nth % AHEAD == 0) read_from(nth);
                Index row = tile.row(nth);
                bool live = tile.is_live(nth);
                Inputs& in = held[nth % AHEAD];
${passes}
            }
${results}
            __syncwarp();
        }
    }
    sync_cluster<${blocks}>();  // no block may leave while another can still signal it
}
