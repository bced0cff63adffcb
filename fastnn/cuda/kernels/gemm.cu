// Our GEMMs, on the main loop of `gemm.cuh`.
#include "hopper.cuh"
#include "gemm_tile.cuh"

struct NoLoop {};

template <typename Main> typename Main::Sums starting_from(const typename Main::T* bias, const typename Main::Job& job) {
    typename Main::Sums sums;
    UNROLL for (int run = 0; run < 8 * job.BOXES; run++) {  // of 8 columns
        int within = run % 8 * 8 + threadIdx.x % 4 * 2;
        bool inside = job.COLUMNS % job.WIDTH == 0 || job.left + run * 8 % job.WIDTH < job.COLUMNS;
        Vec<float, 2> two = load<2>(bias + (inside ? job.column_of(run / 8) + within : 0));
        UNROLL for (int i = 0; i < 8; i++) sums[i / 4][4 * run + i % 4] = two[i % 2];
    }
    return sums;
}

// A prologue makes a as it is needed. The jobs on the left also store what it writes.
template <typename Main, typename Prologue> void run_prologue(const Main& main, const Prologue& prologue, const TensorMap& b) {
    using Job = typename Main::Job;
    auto tile_of = [&](u32 count, u32 stage) {
        const Job job(main.job(count / Job::STEPS));
        return GemmTile<typename Main::T, Job::ROWS, Job::INNER, DEPTH>(stage, job.top, count % Job::STEPS * DEPTH, job.left == 0);
    };
    for (u32 count = main.group - Main::CONSUMERS; main.has(count / Job::STEPS); count += Main::FEEDERS) {
        if (u32 next = count + Main::FEEDERS; main.has(next / Job::STEPS)) prologue.start_fetching(tile_of(next, 0));
        main.feed(count, b, [&](u32 stage) { prologue.run(tile_of(count, stage)); });
    }
}

// epilogue(prologue() × b + bias), with the loops of `gemm_loop.cu`. With no prologue, TMA loads a.
template <typename Main, bool BIASED, typename Prologue, typename Epilogue>
__global__ void __launch_bounds__(Main::THREADS, 1) __cluster_dims__(Main::CLUSTER) fused_gemm(
    const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const typename Main::T* bias,
    const __grid_constant__ Prologue prologue, const __grid_constant__ Epilogue epilogue) {
    using Job = typename Main::Job;
    constexpr int ALL_REGISTERS = 65536 / Main::THREADS / 8 * 8 * Main::THREADS / 128;
    constexpr int PRODUCER_REGISTERS = Main::FEEDERS ? (ALL_REGISTERS - 160 * Main::CONSUMERS) / Main::PRODUCERS / 8 * 8 : 32;
    const Main main;
    if (main.group >= Main::CONSUMERS) {
        give_up_registers<PRODUCER_REGISTERS>();
        if constexpr (Main::FEEDERS) run_prologue(main, prologue, b);
        else main.load(a, b);
    } else {
        take_registers<(ALL_REGISTERS - Main::PRODUCERS * PRODUCER_REGISTERS) / Main::CONSUMERS / 8 * 8>();
        for (int turn = main.group; main.has(turn); turn += Main::CONSUMERS) {
            const Job job(main.job(turn));
            const GemmTile<typename Main::T, Job::ROWS, Job::COLUMNS, Job::WIDTH> tile(main.own_tile(), job.top, job.left);
            const bool has_rows = job.top < Job::ROWS;  // the last cluster may have a block too many
            if (has_rows) epilogue.start_fetching(tile);
            typename Main::Sums sums = {};
            if constexpr (BIASED) sums = starting_from<Main>(bias, job);
            main.template multiply_tile<BIASED>(turn, sums);
            tile.put(sums);
            if (has_rows) epilogue.run(tile);
            __syncwarp();
        }
    }
    sync_cluster<Main::CLUSTER>();  // no block may leave while another can still signal it
}

// A weight's gradient, as `parts` of (COLUMNS, taps, INNER) that are still to be added up.
template <typename Main>
__global__ void __launch_bounds__(Main::THREADS, 1) __cluster_dims__(Main::CLUSTER) split_gemm(
    const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, float* parts) {
    using Job = typename Main::Job;
    const Main main;
    if (main.group) main.load(a, b);
    for (int turn = 0; !main.group && main.has(turn); turn++) {
        const Job job(main.job(turn));
        typename Main::Sums sums = {};
        main.template multiply_tile<false>(turn, sums);
        UNROLL for (int i = 0; i < 4; i++) {
            int half = i / 2, inner = job.inner_of(half) + main.self / 32 * 16 + main.self % 32 / 4 + i % 2 * 8;
            int left = job.left + main.self % 4 * 2;
            float* first = parts + ((i64(job.part) * Job::COLUMNS + left) * Job::TAPS + job.tap_of(half)) * Job::INNER + inner;
            UNROLL for (int nth = 0; nth < 16 * Job::BOXES; nth++) {
                int column = nth / 2 * 8 + nth % 2;
                if (inner >= Job::INNER || left + column >= Job::COLUMNS) continue;
                first[column * Job::TAPS * Job::INNER] = sums[half][nth / 2 * 4 + i % 2 * 2 + nth % 2];
            }
        }
    }
    sync_cluster<Main::CLUSTER>();
}
