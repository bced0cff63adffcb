// A GEMM with generated loops before and after it, on the main loop of `gemm.cuh`.
#include "hopper.cuh"
#include "gemm_tile.cuh"

struct NoLoop {
    struct Arguments {};
};

template <typename Loop, typename... Others> struct Epilogues {
    struct Arguments {
        typename Loop::Arguments own;
        typename Epilogues<Others...>::Arguments others;
    };
    Loop loop;
    Epilogues<Others...> others;

    Epilogues(const Arguments& given) : loop{given.own}, others(given.others) {}
    template <typename Visit> void each(Visit visit) { visit(loop), others.each(visit); }
};

template <typename Loop> struct Epilogues<Loop> {
    using Arguments = typename Loop::Arguments;
    Loop loop;

    Epilogues(const Arguments& given) : loop{given} {}
    template <typename Visit> void each(Visit visit) { visit(loop); }
};

// A consumer's share of a job, once it is multiplied.
template <typename Main> struct Result {
    using T = typename Main::T;
    using Job = typename Main::Job;
    using Places = decltype(Job(0).places(0));
    const Main& main;
    const Job job;

    Result(const Main& main, int turn) : main(main), job(main.job(turn)) {}

    // Calls visit(loop, tile) for the loops that have any of its columns.
    template <typename Loops, typename Visit> void each(Loops&& loops, Visit visit) const {
        loops.each([&](auto& loop) { if_within(loop, visit); });
    }

    template <typename Loop, typename Visit> void if_within(Loop& loop, Visit visit) const {
        constexpr int WIDTH = Job::WIDTH / Loop::SPREAD, END = Loop::FIRST + Loop::COLUMNS * Loop::SPREAD;
        constexpr bool WHOLE = Loop::FIRST % Job::WIDTH == 0 && Loop::COLUMNS % WIDTH == 0;
        using Tile = GemmTile<T, Places, Loop::COLUMNS, WIDTH, Loop::SPREAD, WHOLE>;
        bool is_outside = (Loop::FIRST && job.left + Job::WIDTH <= Loop::FIRST) || (END < Job::COLUMNS && job.left >= END);
        if (is_outside || job.is_spare(main.member)) return;
        visit(loop, Tile(main.own_tile(), job.places(main.member), (job.left - Loop::FIRST) / Loop::SPREAD));
    }

    // Waits for the sums, and leaves them in the tile with the bias.
    template <bool BIASED> void take(typename Main::Progress& own, const T* bias) const {
        constexpr int RUNS = 8 * Job::BOXES;  // of 8 columns
        Packed<T, 2> pairs[RUNS];
        if constexpr (BIASED) {
            UNROLL for (int run = 0; run < RUNS; run++) {
                bool inside = Job::COLUMNS % Job::WIDTH == 0 || job.left + run * 8 % Job::WIDTH < Job::COLUMNS;
                pairs[run] = fetch<2>(bias + (inside ? job.column_of(run / 8) + run % 8 * 8 + threadIdx.x % 4 * 2 : 0));
            }
        }
        main.finish(own);
        if constexpr (BIASED) {
            UNROLL for (auto& half : own.sums.at) {
                UNROLL for (int i = 0; i < 4 * RUNS; i++) half[i] += pairs[i / 4][i % 2];
            }
        }
        GemmTile<T, Places, Job::COLUMNS, Job::WIDTH>(main.own_tile(), job.places(main.member), job.left).put(own.sums);
    }
};

// Of the jobs that share rows, only the one on the left stores what the prologue writes.
template <typename Main, typename Prologue> void run_prologue(const Main& main, Prologue prologue) {
    using Job = typename Main::Job;
    for (u32 count = main.group - Main::CONSUMERS; main.has(count / Job::STEPS); count += Main::FEEDERS) {
        const Job job(main.job(count / Job::STEPS));
        main.feed(count, [&](u32 stage, auto wait) {
            using Tile = GemmTile<typename Main::T, decltype(job.places(0)), Job::INNER, DEPTH>;
            prologue.run(Tile(stage, job.places(0), count % Job::STEPS * DEPTH, !job.left), [&](int nth) {
                if (!nth) wait();
            });
        });
    }
}

// One consumer multiplies while the others run their epilogues. If all of a consumer's tiles are in the SAME_COLUMNS, it
// leaves one share of their results, in the place of its first tile's.
template <typename Loops, bool BIASED, bool SAME_COLUMNS, typename Main>
void run_by_turns(const Main& main, const typename Main::T* bias, const typename Loops::Arguments& arguments) {
    Loops epilogues(arguments);
    auto finish = [](auto& loop, auto tile) { loop.finish(tile); };
    // The epilogues' inputs come into the L2 cache a few rows a step: all blocks' at once would hold up TMA.
    constexpr int PACE = Main::STEPS > 4 ? Main::STEPS - 2 : 1;
    for (int turn = main.group; main.has(turn); turn += Main::CONSUMERS) {
        const Result<Main> result(main, turn);
        auto start_fetching = [&](int step) {
            result.each(epilogues, [&](const auto& loop, auto tile) {
                constexpr int ROWS = decltype(tile)::ROWS, AT_ONCE = divided_up(ROWS, PACE);
                UNROLL for (int i = 0; i < AT_ONCE; i++) {
                    if (step * AT_ONCE + i < ROWS) loop.start_fetching(tile, step * AT_ONCE + i);
                }
            });
        };
        if (PACE == 1) start_fetching(0);
        typename Main::Progress own(turn);
        main.multiply_tile(turn, own, [&](int step) {
            if (PACE > 1) start_fetching(step);
        });
        result.template take<BIASED>(own, bias);
        result.each(epilogues, [](auto& loop, auto tile) { loop.run(tile, [](int) {}); });
        if (!SAME_COLUMNS) result.each(epilogues, finish), epilogues = Loops(arguments);
        __syncwarp();
    }
    if (SAME_COLUMNS) Result<Main>(main, main.group).each(epilogues, finish);
}

// A team's sums leave no registers for another. So its members run a tile's epilogues between the steps of the next.
template <typename Loops, bool BIASED, typename Main>
void run_as_team(const Main& main, const typename Main::T* bias, const typename Loops::Arguments& arguments) {
    for (int turn = 0;; turn++) {
        typename Main::Progress own(turn);
        auto multiply_until = [&](int end) { main.multiply_until(own, end, [](int) {}); };
        if (!main.has(turn)) own.step = Main::STEPS;
        multiply_until(1);
        if (turn) {
            Result<Main>(main, turn - 1).each(Loops(arguments), [&](auto& loop, auto tile) {
                loop.run(tile, [&](int nth) { multiply_until(divided_up((nth + 1) * Main::STEPS, tile.ROWS)); });
                loop.finish(tile);
            });
        }
        multiply_until(Main::STEPS);
        if (!main.has(turn)) break;
        const Result<Main> result(main, turn);
        result.each(Loops(arguments), [](const auto& loop, auto tile) {
            UNROLL for (int nth = 0; nth < loop.BATCH; nth++) loop.start_fetching(tile, nth);
        });
        sync_named(GROUP + main.group, 128);  // a sum down the columns reads other warps' rows
        result.template take<BIASED>(own, bias);
    }
    wgmma_wait<0>();
}

// epilogues(prologue(a) × b + bias), with the loops of `gemm_loop.cu`.
template <typename Main, bool BIASED, bool SAME_COLUMNS, typename Prologue, typename Loops>
__global__ void __launch_bounds__(Main::THREADS, 1) __cluster_dims__(Main::CLUSTER) fused_gemm(
    const __grid_constant__ Sources a, const __grid_constant__ TensorMap b, const typename Main::T* bias,
    const __grid_constant__ typename Prologue::Arguments prologue, const __grid_constant__ typename Loops::Arguments epilogues) {
    constexpr int WORKERS = Main::CONSUMERS + Main::FEEDERS, REGISTERS = WORKERS == 3 ? 160 : 232;
    const Main main;
    if (main.group == WORKERS) {
        give_up_registers<32>();
        main.load(a, b);
    } else if (main.group < Main::CONSUMERS) {
        take_registers<REGISTERS>();
        if constexpr (Main::Job::TEAM > 1) run_as_team<Loops, BIASED>(main, bias, epilogues);
        else run_by_turns<Loops, BIASED, SAME_COLUMNS>(main, bias, epilogues);
    } else if constexpr (Main::FEEDERS) {
        take_registers<REGISTERS>();
        run_prologue(main, Prologue{prologue});
    }
    sync_cluster<Main::CLUSTER>();  // no block may leave while another can still signal it
}
