// The two products that meet a transformer's GELU, with the GELU done on the sums while they are in registers:
//
//   forward:  before = a × bᵀ + bias,  out = gelu(before)
//   backward: out = (a × b) × gelu′(before), and its column sums for the bias
//
// cuBLASLt's epilogues for these leave the tensor cores idle while they run. Here two warpgroups take turns:
// one multiplies a 128 × 128 tile while the other finishes the tile before. A third only orders the loads.
#include "hopper.cuh"
#include "special.cuh"

constexpr int SIDE = 128, DEPTH = 64, STAGES = 5;
constexpr int BOX_BYTES = SIDE * 128, PAIR_BYTES = 2 * BOX_BYTES;  // a stage is a's box and b's; a tile is two boxes
enum Named { TURN = 1, GROUP = 3 };  // barrier names, one of each for each warpgroup

// Shared memory, from a 1,024-byte boundary.
struct Layout {
    u32 start;
    u32 stage(int number) const { return start + number * PAIR_BYTES; }
    u32 tile(int group) const { return stage(STAGES + group); }
    Barrier filled(int number) const { return {tile(2) + 8 * number}; }
    Barrier emptied(int number) const { return filled(STAGES + number); }
    Barrier tile_filled(int group) const { return filled(2 * STAGES + group); }
};

constexpr double GELU_LINEAR = 1.5957691216057308, GELU_CUBIC = 0.044715 * GELU_LINEAR;

inline float gelu_tanh_of(float x) { return quick_tanh(x * (float(GELU_LINEAR / 2) + float(GELU_CUBIC / 2) * (x * x))); }

inline float quick_gelu(float x) { return fma(0.5f * x, gelu_tanh_of(x), 0.5f * x); }

inline float quick_gelu_slope(float x) {
    float t = gelu_tanh_of(x), inner_slope = float(GELU_LINEAR / 4) + float(3 * GELU_CUBIC / 4) * (x * x);
    return fma(x * inner_slope, fma(-t, t, 1.0f), fma(0.5f, t, 0.5f));
}

template <typename T, bool BACKWARD>
__global__ void __launch_bounds__(384, 1) gemm_gelu(
    const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const __grid_constant__ TensorMap before,
    const __grid_constant__ TensorMap out, const T* bias, float* column_sums, int rows, int columns, int depth) {
    using Pair = Packed<T, 2>;
    Layout shared{aligned_shared()};
    int across = (columns + SIDE - 1) / SIDE, tiles = (rows + SIDE - 1) / SIDE * across, steps = (depth + DEPTH - 1) / DEPTH;
    int group = __shfl_sync(0xffffffffu, threadIdx.x / 128, 0), self = threadIdx.x % 128;
    if (threadIdx.x == 0) {
        for (int stage = 0; stage < STAGES; stage++) shared.filled(stage).init(1), shared.emptied(stage).init(4);
        shared.tile_filled(0).init(1), shared.tile_filled(1).init(1);
        publish_shared();
    }
    __syncthreads();

    if (group == 2) {
        give_up_registers<40>();
        for (int tile = blockIdx.x, count = 0; self == 0 && tile < tiles; tile += gridDim.x) {
            int row = tile / across * SIDE, column = tile % across * SIDE;
            for (int inner = 0; inner < depth; inner += DEPTH, count++) {
                int stage = count % STAGES;
                shared.emptied(stage).wait(count / STAGES % 2 ^ 1);
                Barrier filled = shared.filled(stage);
                filled.arrive_expecting(PAIR_BYTES);
                load_box(shared.stage(stage), a, row, inner, filled);
                if constexpr (BACKWARD) {
                    load_box(shared.stage(stage) + BOX_BYTES, b, inner, column, filled);
                    load_box(shared.stage(stage) + BOX_BYTES * 3 / 2, b, inner, column + 64, filled);
                } else {
                    load_box(shared.stage(stage) + BOX_BYTES, b, column, inner, filled);
                }
            }
        }
    } else {
        take_registers<232>();
        auto pair_at = [&](int row, int run, int pair) {  // a run is 8 columns
            return &shared_at<Pair>(swizzled(shared.tile(group) + run / 8 * BOX_BYTES, row, run % 8) + pair * 4);
        };
        Vec<float, 64> sums[2] = {};
        auto each_pair = [&](int run, auto visit) {
            UNROLL for (int i = 0; i < 4; i++) {
                float* two = &sums[i / 2][4 * run + i % 2 * 2];
                visit(two[0], two[1], *pair_at(i / 2 * 64 + self / 32 * 16 + i % 2 * 8 + self % 32 / 4, run, self % 4));
            }
        };
        auto reclaim_tile = [&] {
            if (self == 0) wait_until_stores_have_read();
            sync_named(GROUP + group, 128);
        };

        for (int turn = group, tile; (tile = blockIdx.x + turn * gridDim.x) < tiles; turn += 2) {
            int row = tile / across * SIDE, column = tile % across * SIDE;
            auto send_tile = [&](const TensorMap& map) {
                publish_shared();
                sync_named(GROUP + group, 128);
                for (int box = 0; self == 0 && box < 2; box++) {
                    store_box(map, row, column + 64 * box, shared.tile(group) + box * BOX_BYTES);
                }
            };
            Pair biases[16] = {};
            if constexpr (!BACKWARD) {
                UNROLL for (int run = 0; run < 16; run++) {
                    if (bias && column + 8 * run < columns) biases[run] = fetch<2>(bias + column + 8 * run + self % 4 * 2);
                }
            } else {
                reclaim_tile();
                if (self == 0) shared.tile_filled(group).arrive_expecting(PAIR_BYTES);
                for (int box = 0; self == 0 && box < 2; box++) {
                    load_box(shared.tile(group) + box * BOX_BYTES, before, row, column + 64 * box, shared.tile_filled(group));
                }
            }

            if (turn) sync_named(TURN + group, 256);
            for (int step = 0; step < steps; step++) {
                int count = turn * steps + step, stage = count % STAGES;
                shared.filled(stage).wait(count / STAGES % 2);
                pin(sums[0]), pin(sums[1]);
                begin_products();
                UNROLL for (int slice = 0; slice < DEPTH / 16; slice++) {
                    u32 left = shared.stage(stage) + 32 * slice, right = shared.stage(stage) + BOX_BYTES;
                    u64 b_slice = BACKWARD ? operand_at(right + 16 * 128 * slice, BOX_BYTES / 2) : operand_at(right + 32 * slice);
                    multiply<T, false, BACKWARD>(sums[0], operand_at(left), b_slice, step || slice);
                    multiply<T, false, BACKWARD>(sums[1], operand_at(left + BOX_BYTES / 2), b_slice, step || slice);
                }
                commit_products();
                wait_for_products<1>();
                if (step && self % 32 == 0) shared.emptied((count - 1) % STAGES).arrive();
            }
            if (tile + gridDim.x < tiles) arrive_named(TURN + 1 - group, 256);
            wait_for_products<0>();
            pin(sums[0]), pin(sums[1]);
            if (self % 32 == 0) shared.emptied((turn * steps + steps - 1) % STAGES).arrive();

            if constexpr (!BACKWARD) {
                reclaim_tile();
                UNROLL for (int run = 0; run < 16; run++) {
                    each_pair(run, [&](float& x, float& y, Pair& pair) {
                        pair.set(Vec<float, 2>{x += biases[run][0], y += biases[run][1]});
                    });
                }
                send_tile(before);
                UNROLL for (int i = 0; i < 128; i++) sums[i / 64][i % 64] = quick_gelu(sums[i / 64][i % 64]);
                pin(sums[0]), pin(sums[1]);  // so that this is done while the store reads the tile
                reclaim_tile();
                UNROLL for (int run = 0; run < 16; run++) {
                    each_pair(run, [&](float& x, float& y, Pair& pair) { pair.set(Vec<float, 2>{x, y}); });
                }
                send_tile(out);
            } else {
                shared.tile_filled(group).wait(turn / 2 % 2);
                UNROLL for (int run = 0; run < 16; run++) {
                    each_pair(run, [&](float& x, float& y, Pair& pair) {
                        x *= quick_gelu_slope(pair[0]), y *= quick_gelu_slope(pair[1]);
                    });
                }
                UNROLL for (int run = 0; run < 16; run++) {
                    each_pair(run, [&](float& x, float& y, Pair& pair) { pair.set(Vec<float, 2>{x, y}); });
                }
                send_tile(out);
                int half = self / 64, pair = self % 64;  // a row of `column_sums` is for 64 rows of `out`
                if (column_sums && column + 2 * pair < columns) {
                    Vec<float, 2> total = {};
                    UNROLL for (int down = 0; down < 64; down++) {
                        Pair values = *pair_at(64 * half + down, pair / 4, pair % 4);
                        total[0] += values[0], total[1] += values[1];
                    }
                    store(column_sums + i64(row / 64 + half) * columns + column + 2 * pair, total);
                }
            }
        }
        if (self == 0) wait_until_stores_are_done();
    }
}
