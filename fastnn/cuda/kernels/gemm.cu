// A GEMM with generated loops before and after it, on the main loop of `gemm.cuh`.
#include "hopper.cuh"
#include "gemm_tile.cuh"

struct NoLoop {};

template <typename Loop, typename... Others> struct Epilogues {
    Loop loop;
    Epilogues<Others...> others;

    template <typename Visit> void each(Visit visit) const { visit(loop), others.each(visit); }
};

template <typename Loop> struct Epilogues<Loop> {
    Loop loop;

    template <typename Visit> void each(Visit visit) const { visit(loop); }
};

// Calls visit(loop, tile) if the job has any of the loop's columns.
template <typename Main, typename Loop, typename Visit>
void if_within(const Main& main, const typename Main::Job& job, const Loop& loop, Visit visit) {
    constexpr int WIDTH = Main::Job::WIDTH / Loop::SPREAD, END = Loop::FIRST + Loop::COLUMNS * Loop::SPREAD;
    constexpr bool WHOLE = Loop::FIRST % Main::Job::WIDTH == 0 && Loop::COLUMNS % WIDTH == 0;
    using Tile = GemmTile<typename Main::T, decltype(job.places()), Loop::COLUMNS, WIDTH, Loop::SPREAD, WHOLE>;
    if ((Loop::FIRST && job.left + job.WIDTH <= Loop::FIRST) || (END < job.COLUMNS && job.left >= END)) return;
    visit(loop, Tile(main.own_tile(), job.places(), (job.left - Loop::FIRST) / Loop::SPREAD));
}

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

// Of the jobs that share rows, only the one on the left stores what the prologue writes.
template <typename Main, typename Prologue> void run_prologue(const Main& main, const Prologue& prologue) {
    using Job = typename Main::Job;
    for (u32 count = main.group - Main::CONSUMERS; main.has(count / Job::STEPS); count += Main::FEEDERS) {
        const Job job(main.job(count / Job::STEPS));
        main.feed(count, [&](u32 stage, auto wait) {
            using Tile = GemmTile<typename Main::T, decltype(job.places()), Job::INNER, DEPTH>;
            prologue.run(Tile(stage, job.places(), count % Job::STEPS * DEPTH, !job.left), wait);
        });
    }
}

template <bool BIASED, typename Main, typename Epilogue>
void run_tile(const Main& main, int turn, const typename Main::T* bias, const Epilogue& epilogues) {
    using Job = typename Main::Job;
    const Job job(main.job(turn));
    auto each_loop = [&](auto visit) { epilogues.each([&](const auto& loop) { if_within(main, job, loop, visit); }); };
    // The epilogues' inputs come into the L2 cache a few rows a step: all blocks' at once would hold up TMA.
    constexpr int PACE = Job::STEPS > 4 ? Job::STEPS - 2 : 1;
    auto start_fetching = [&](int step) {
        each_loop([&](const auto& loop, auto tile) {
            constexpr int ROWS = decltype(tile)::ROWS, AT_ONCE = divided_up(ROWS, PACE);
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                if (step * AT_ONCE + i < ROWS) loop.start_fetching(tile, step * AT_ONCE + i);
            }
        });
    };
    if (PACE == 1) start_fetching(0);
    typename Main::Sums sums = {};
    if constexpr (BIASED) sums = starting_from<Main>(bias, job);
    main.template multiply_tile<BIASED>(turn, sums, [&](int step) {
        if (PACE > 1) start_fetching(step);
    });
    GemmTile<typename Main::T, decltype(job.places()), Job::COLUMNS, Job::WIDTH>(main.own_tile(), job.places(), job.left).put(sums);
    if (!job.is_spare()) each_loop([](const auto& loop, auto tile) { loop.run(tile, [] {}); });
    __syncwarp();
}

// epilogues(prologue(a) × b + bias), with the loops of `gemm_loop.cu`.
template <typename Main, bool BIASED, typename Prologue, typename Epilogue>
__global__ void __launch_bounds__(Main::THREADS, 1) __cluster_dims__(Main::CLUSTER) fused_gemm(
    const __grid_constant__ Sources a, const __grid_constant__ TensorMap b, const typename Main::T* bias,
    const __grid_constant__ Prologue prologue, const __grid_constant__ Epilogue epilogues) {
    constexpr int WORKERS = Main::CONSUMERS + Main::FEEDERS, REGISTERS = WORKERS == 3 ? 160 : 232;
    const Main main;
    if (main.group == WORKERS) {
        give_up_registers<32>();
        main.load(a, b);
    } else if (main.group < Main::CONSUMERS) {
        take_registers<REGISTERS>();
        for (int turn = main.group; main.has(turn); turn += Main::CONSUMERS) run_tile<BIASED>(main, turn, bias, epilogues);
    } else if constexpr (Main::FEEDERS) {
        take_registers<REGISTERS>();
        run_prologue(main, prologue);
    }
    sync_cluster<Main::CLUSTER>();  // no block may leave while another can still signal it
}
