// A recurrent layer's whole sequence in one persistent kernel, for 16-bit values on Ampere and newer.
//
// A block has a slice of the units (blockIdx.x) for a group of samples (blockIdx.y). Its part of the weight stays in
// registers and shared memory throughout. Each step needs what all of the group's blocks made in the last one, and a step
// is so short that a barrier among them would double its time. So the values are their own signal: every step has its
// place in an `exchange` array, filled beforehand with a NaN that no rounding gives, and readers poll until that is gone.
#include "cells.cuh"
#include "tiles.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr u32 UNWRITTEN = ~0u;
constexpr int LOOK_AHEAD = 3;  // steps: loads return in order, so one that missed the L2 cache would hold up the polling

struct alignas(16) Words { u32 at[4]; };

#ifdef __CUDA_ARCH__
inline Words poll(const Words* from) {
    Words words;
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3]) : "l"(from) : "memory");
    return words;
}
inline void post(void* to, u32 word) {
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}
#endif

// A step's GEMM in one block: (OUTPUTS × UNITS) rows of the weight, times INPUTS values from every unit, for SAMPLES samples.
// ROW_WARPS warps divide the rows, and the rest the sum, in chunks of 32 terms. A warp holds HELD tiles in registers.
template <int OUTPUTS_, int INPUTS_, int UNITS_, int SLICES, int SAMPLES_, int ROW_WARPS_, int HELD_> struct Split {
    static constexpr int OUTPUTS = OUTPUTS_, INPUTS = INPUTS_, UNITS = UNITS_, SAMPLES = SAMPLES_;
    static constexpr int ROW_WARPS = ROW_WARPS_, HELD = HELD_;
    static constexpr int ALL_UNITS = SLICES * UNITS, TERMS = INPUTS * ALL_UNITS, SUM_WARPS = WARPS / ROW_WARPS;
    static constexpr int DOWN = (OUTPUTS * UNITS + 16 * ROW_WARPS - 1) / (16 * ROW_WARPS);
    static constexpr int ACROSS = SAMPLES / 8;  // a warp's tiles
    static constexpr int CHUNKS = (TERMS + 32 * SUM_WARPS - 1) / (32 * SUM_WARPS), TILES = 2 * DOWN * CHUNKS;
    static constexpr int OWNED = (UNITS * SAMPLES + THREADS - 1) / THREADS;  // units that a thread has

    static int first_row() { return threadIdx.x / 32 % ROW_WARPS * DOWN * 16; }
    static int sum_warp() { return threadIdx.x / 32 / ROW_WARPS; }
    static int owned_unit(int nth) { return (nth * THREADS + threadIdx.x) % UNITS; }
    static int owned_sample(int nth) { return (nth * THREADS + threadIdx.x) / UNITS; }

    static Spot spot(const Sequence& sequence, int nth) {
        int sample = owned_sample(nth) < SAMPLES ? blockIdx.y * SAMPLES + owned_sample(nth) : sequence.batch;
        return {sample, int(blockIdx.x) * UNITS + owned_unit(nth), sequence.batch, sequence.width};
    }
};

// Puts the weight in the order in which threads hold it: (slices, tiles, threads). The order of a sum's terms is free, so
// a lane takes 8 neighbours of each chunk, which it can poll as one load. The grid is (slices, tiles).
template <typename T, typename Shape, bool BACKWARD>
__global__ void pack_weight(const T* weight, void* packed, int width) {
    int half = blockIdx.y % 2, down = blockIdx.y / 2 % Shape::DOWN;
    int chunk = Shape::sum_warp() * Shape::CHUNKS + blockIdx.y / 2 / Shape::DOWN;
    Packed<T, 8, false> tile;
    UNROLL for (int i = 0; i < 8; i++) {
        int row = Shape::first_row() + 16 * down + row_of(i);
        int term = 32 * chunk + lane() % 4 * 8 + 4 * half + i / 4 * 2 + i % 2;
        int own = blockIdx.x * Shape::UNITS + row % Shape::UNITS, other = term % Shape::ALL_UNITS;
        int output = row / Shape::UNITS, input = term / Shape::ALL_UNITS;
        bool exists = output < Shape::OUTPUTS && input < Shape::INPUTS && own < width && other < width;
        int place = BACKWARD ? (input * width + other) * width + own : (output * width + own) * width + other;
        tile.elements[i] = exists ? weight[place] : T{};
    }
    static_cast<Packed<T, 8, false>*>(packed)[(blockIdx.x * Shape::TILES + blockIdx.y) * THREADS + threadIdx.x] = tile;
}

template <typename T, typename Shape> struct StepGemm {
    static constexpr int DOWN = Shape::DOWN, ACROSS = Shape::ACROSS, CHUNKS = Shape::CHUNKS, SAMPLES = Shape::SAMPLES;
    static constexpr int HELD = Shape::HELD;
    static constexpr int ROUND_VALUES = (Shape::TERMS + 31) / 32 * 32 * SAMPLES;
    struct Shared {
        // By the round's parity, so that one barrier a round will do. The 4 puts a tile's columns in different banks.
        float sums[2][Shape::SUM_WARPS][SAMPLES][16 * DOWN * Shape::ROW_WARPS + 4];
        Words tiles[Shape::TILES - HELD + 1][THREADS];
    };
    Shared& shared = *static_cast<Shared*>(dynamic_shared());
    T* exchange;  // (rounds, groups, chunks, samples, 32)
    Words held[HELD];

    StepGemm(const void* packed, void* exchange) : exchange(static_cast<T*>(exchange) + blockIdx.y * ROUND_VALUES) {
        const Words* from = static_cast<const Words*>(packed) + blockIdx.x * Shape::TILES * THREADS + threadIdx.x;
        UNROLL for (int tile = 0; tile < HELD; tile++) held[tile] = from[tile * THREADS];
        for (int tile = HELD; tile < Shape::TILES; tile++) shared.tiles[tile - HELD][threadIdx.x] = from[tile * THREADS];
    }

    T* place(int round, int term, int sample) const {
        return exchange + i64(round) * (gridDim.y * ROUND_VALUES) + ((term / 32 * SAMPLES + sample) * 32 + term % 32);
    }
    T* own_place(int round, int nth, int input) const {
        return place(round, input * Shape::ALL_UNITS + blockIdx.x * Shape::UNITS + Shape::owned_unit(nth),
                     Shape::owned_sample(nth));
    }
    static bool posts(int nth) { return lane() % 2 == 0 && Shape::owned_sample(nth) < SAMPLES; }

    void publish(int round, int nth, Vec<float, Shape::INPUTS> values) const {
        UNROLL for (int input = 0; input < Shape::INPUTS; input++) {
            u32 word = narrow_pair<T>(values[input], __shfl_xor_sync(0xffffffffu, values[input], 1));
            if (posts(nth)) post(own_place(round, nth, input), word);
        }
    }
    void prepare_to_publish(int round, int nth) const {
        UNROLL for (int input = 0; input < Shape::INPUTS; input++) if (posts(nth)) prefetch(own_place(round, nth, input));
    }

    // Waits for COUNT chunks of a round's values.
    template <int COUNT> void gather(Words (&values)[COUNT][ACROSS], int round, int first_chunk) const {
        int first_term = 32 * (Shape::sum_warp() * CHUNKS + first_chunk) + lane() % 4 * 8;
        const Words* from = reinterpret_cast<const Words*>(place(round, first_term, lane() / 4));
        auto exists = [&](int chunk) {
            return first_chunk + chunk < CHUNKS &&
                   (Shape::TERMS == 32 * CHUNKS * Shape::SUM_WARPS || first_term + 32 * chunk < Shape::TERMS);
        };
        auto is_late = [](const Words& words) {
            return max(max(words.at[0], words.at[1]), max(words.at[2], words.at[3])) == UNWRITTEN;
        };
        bool late[COUNT * ACROSS], any;
        UNROLL for (int i = 0; i < COUNT * ACROSS; i++) late[i] = exists(i / ACROSS), values[i / ACROSS][i % ACROSS] = {};
        int tries = 0;
        do {
            UNROLL for (int i = 0; i < COUNT * ACROSS; i++) {
                if (late[i]) values[i / ACROSS][i % ACROSS] = poll(from + 32 * i);
            }
            any = false;
            UNROLL for (int i = 0; i < COUNT * ACROSS; i++) any |= late[i] = is_late(values[i / ACROSS][i % ACROSS]);
            if (++tries == 1 << 24) __trap();  // after seconds: an error is better than a GPU that hangs
        } while (__ballot_sync(0xffffffffu, any));
    }

    void multiply(int round) const {
        constexpr int AT_ONCE = CHUNKS * ACROSS <= 8 ? CHUNKS : 8 / ACROSS;  // chunks
        constexpr int CHAINS = DOWN * ACROSS <= 2 ? 2 : 1;                   // so that one mma need not wait for the last
        float sums[CHAINS][DOWN][ACROSS][4] = {};
        UNROLL for (int first = 0; first < CHUNKS; first += AT_ONCE) {
            Words values[AT_ONCE][ACROSS];
            gather(values, round, first);
            UNROLL for (int i = 0; i < 2 * DOWN * AT_ONCE; i++) {
                int tile = 2 * DOWN * first + i, half = i % 2;
                if (tile >= Shape::TILES) continue;
                Words a = tile < HELD ? held[tile] : shared.tiles[tile - HELD][threadIdx.x];
                UNROLL for (int across = 0; across < ACROSS; across++) {
                    const Words& b = values[i / 2 / DOWN][across];
                    multiply_16x8<T>(sums[half % CHAINS][i / 2 % DOWN][across], a.at, b.at[2 * half], b.at[2 * half + 1]);
                }
            }
        }
        UNROLL for (int i = 0; i < 4 * DOWN * ACROSS; i++) {
            int down = i / 4 / ACROSS, across = i / 4 % ACROSS;
            int sample = 8 * across + column_of(i % 4), row = Shape::first_row() + 16 * down + row_of(i % 4);
            if constexpr (CHAINS == 2) sums[0][down][across][i % 4] += sums[1][down][across][i % 4];
            shared.sums[round % 2][Shape::sum_warp()][sample][row] = sums[0][down][across][i % 4];
        }
        __syncthreads();
    }

    Vec<float, Shape::OUTPUTS> result(int round, int nth) const {
        Vec<float, Shape::OUTPUTS> totals = {};
        int sample = min(Shape::owned_sample(nth), SAMPLES - 1);
        UNROLL for (int i = 0; i < Shape::OUTPUTS * Shape::SUM_WARPS; i++) {
            int output = i % Shape::OUTPUTS;
            totals[output] +=
                shared.sums[round % 2][i / Shape::OUTPUTS][sample][output * Shape::UNITS + Shape::owned_unit(nth)];
        }
        return totals;
    }
};

#define FOR_OWNED UNROLL for (int nth = 0; nth < Shape::OWNED; nth++)

// Round t of the exchange is the hidden state before step t.
template <typename T, typename Cell, typename Shape>
__global__ void __launch_bounds__(THREADS, 1)
    scan_forward(const __grid_constant__ Sequence sequence, const void* packed, void* exchange) {
    StepGemm<T, Shape> gemm(packed, exchange);
    ForwardUnit<T, Cell> units[Shape::OWNED];
    FOR_OWNED {
        units[nth].spot = Shape::spot(sequence, nth);
        if (units[nth].spot.exists()) units[nth].begin_at(sequence, 0);
        gemm.publish(0, nth, {units[nth].state.hidden});
    }
    for (int step = 0; step < sequence.steps; step++) {
        FOR_OWNED if (units[nth].spot.exists()) units[nth].read(sequence, step);
        gemm.multiply(step);
        FOR_OWNED {
            units[nth].take(gemm.result(step, nth));
            gemm.publish(step + 1, nth, {units[nth].state.hidden});
        }
        int ahead = min(step + LOOK_AHEAD, sequence.steps - 1);
        FOR_OWNED {
            gemm.prepare_to_publish(ahead + 1, nth);
            if (units[nth].spot.exists()) units[nth].write(sequence, step), units[nth].read_ahead(sequence, ahead);
        }
    }
}

// Round t of the exchange is the gradient of step t's own gates.
template <typename T, typename Cell, typename Shape>
__global__ void __launch_bounds__(THREADS, 1)
    scan_backward(const __grid_constant__ Sequence sequence, const void* packed, void* exchange) {
    StepGemm<T, Shape> gemm(packed, exchange);
    BackwardUnit<T, Cell> units[Shape::OWNED];
    float through_weight[Shape::OWNED] = {};
    FOR_OWNED {
        units[nth].spot = Shape::spot(sequence, nth);
        if (units[nth].spot.exists()) units[nth].resume(sequence), units[nth].read(sequence, sequence.steps - 1);
    }
    for (int step = sequence.steps - 1; step >= 0; step--) {
        FOR_OWNED units[nth].take(through_weight[nth]), gemm.publish(step, nth, units[nth].own);
        int ahead = max(step - LOOK_AHEAD, 0);
        FOR_OWNED {
            gemm.prepare_to_publish(ahead, nth);
            if (!units[nth].spot.exists()) continue;
            units[nth].write(sequence, step), units[nth].read_ahead(sequence, ahead);
            units[nth].read(sequence, max(step - 1, 0));
        }
        gemm.multiply(step);
        FOR_OWNED through_weight[nth] = gemm.result(step, nth)[0];
    }
    FOR_OWNED {
        units[nth].grad.hidden += through_weight[nth];
        if (units[nth].spot.exists()) units[nth].leave(sequence);
    }
}
