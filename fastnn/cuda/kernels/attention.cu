// Self-attention over sequences short enough that one block holds a whole head in shared memory.
//
// Each array is then read once, and no sum crosses a block: the backward pass is deterministic for free.
// threadIdx.x is the lane and threadIdx.y the warp. A warp owns rows of tiles, 16 queries or keys each.
#include "heads.cuh"
#include "random.cuh"
#include "tiles.cuh"

template <int LENGTH_, int WIDTH, int WARPS_, bool CAUSAL_> struct Head {
    static constexpr int LENGTH = LENGTH_, WARPS = WARPS_, THREADS = 32 * WARPS;
    static constexpr int DOWN = (LENGTH + 15) / 16, ACROSS = WIDTH / 16;
    static constexpr bool CAUSAL = CAUSAL_;

    // Back and forth, so that under a causal mask each warp gets a long row for each short one.
    template <typename Visit> static void for_own_rows(Visit visit) {
        _Pragma("unroll 1") for (int round = 0; round * WARPS < DOWN; round++) {
            int down = round * WARPS + (round % 2 ? WARPS - 1 - threadIdx.y : threadIdx.y);
            if (down < DOWN) visit(down);
        }
    }

    static int key_tiles(int query_tile) { return CAUSAL ? query_tile + 1 : DOWN; }
    static bool has_hidden(int query_tile, int key_tile) {
        return CAUSAL ? query_tile == key_tile : LENGTH % 16 && key_tile == DOWN - 1;
    }
    static bool is_hidden(int query, int key) { return key > (CAUSAL ? query : LENGTH - 1); }

    // The same draws as dropout on the whole array of weights.
    static bool keeps(const Mask& mask, u64 stream, int query, int key) {
        i64 position = mask.first + i64(blockIdx.x) * LENGTH * LENGTH + u32(query * LENGTH + key);
        return random_bits(stream, u32(position), u32(position >> 32)) >= mask.threshold;
    }
};

// `logsumexp` gets each query's log₂ of the sum of its exponentials.
template <typename T, typename Shape, bool DROPOUT>
__global__ void __launch_bounds__(Shape::THREADS, 2) attend(
    Heads q, Heads k, Heads v, Heads out, float* logsumexp, Mask mask, int heads, float scale) {
    constexpr int DOWN = Shape::DOWN, ACROSS = Shape::ACROSS, LENGTH = Shape::LENGTH;
    constexpr int CHUNK = DOWN <= 5 ? DOWN : 4;  // key tiles between updates of the running maximum
    struct Shared { SharedTiles<T, DOWN, ACROSS> q, k, v; };
    Shared& shared = *static_cast<Shared*>(dynamic_shared());
    shared.q.template start_fill<Shape::THREADS>(q.of_block<T>(heads), q.row_stride, LENGTH);
    shared.k.template start_fill<Shape::THREADS>(k.of_block<T>(heads), k.row_stride, LENGTH);
    shared.v.template start_fill<Shape::THREADS>(v.of_block<T>(heads), v.row_stride, LENGTH);
    u64 stream = DROPOUT ? stream_of(mask.key, mask.site) : 0;
    scale *= LOG2_E;
    finish_copies();
    __syncthreads();

    Shape::for_own_rows([&](int down) {
        Tile queries[ACROSS];
        UNROLL for (int across = 0; across < ACROSS; across++) queries[across] = shared.q.tile(down, across);
        Sums result[ACROSS] = {};
        float largest[2] = {-infinity<float>(), -infinity<float>()}, total[2] = {};  // of the lane's two rows
        int end = Shape::key_tiles(down);
        _Pragma("unroll 1") for (int first = 0; first < end; first += CHUNK) {
            Sums scores[CHUNK] = {};
            float raised[2] = {largest[0], largest[1]};
            UNROLL for (int i = 0; i < CHUNK; i++) {
                if (first + i >= end) continue;
                UNROLL for (int across = 0; across < ACROSS; across++) {
                    multiply<T>(scores[i], queries[across], shared.k.tile(first + i, across));
                }
                if (Shape::has_hidden(down, first + i)) {
                    UNROLL for (int e = 0; e < 8; e++) {
                        if (Shape::is_hidden(16 * down + row_of(e), 16 * (first + i) + column_of(e))) {
                            scores[i][e] = -infinity<float>();
                        }
                    }
                }
                UNROLL for (int e = 0; e < 8; e++) raised[e / 2 % 2] = fmax(raised[e / 2 % 2], scores[i][e]);
            }
            float fade[2];
            UNROLL for (int row = 0; row < 2; row++) {
                raised[row] = row_max(raised[row]);
                fade[row] = quick_exp2((largest[row] - raised[row]) * scale);
                largest[row] = raised[row], total[row] *= fade[row];
            }
            UNROLL for (int e = 0; e < 8 * ACROSS; e++) result[e / 8][e % 8] *= fade[e / 2 % 2];
            UNROLL for (int i = 0; i < CHUNK; i++) {
                if (first + i >= end) continue;
                UNROLL for (int e = 0; e < 8; e++) {
                    float weight = quick_exp2(scores[i][e] * scale - largest[e / 2 % 2] * scale);
                    total[e / 2 % 2] += weight;
                    int query = 16 * down + row_of(e), key = 16 * (first + i) + column_of(e);
                    scores[i][e] = !DROPOUT || Shape::keeps(mask, stream, query, key) ? weight : 0;
                }
                Tile weights = rounded<T>(scores[i]);
                UNROLL for (int across = 0; across < ACROSS; across++) {
                    multiply<T>(result[across], weights, shared.v.transposed(first + i, across));
                }
            }
        }
        float share[2];
        UNROLL for (int row = 0; row < 2; row++) {
            total[row] = row_sum(total[row]);
            share[row] = (DROPOUT ? float(mask.scale) : 1) / total[row];
            int query = 16 * down + row_of(2 * row);
            if (query < LENGTH && lane() % 4 == 0) {
                logsumexp[i64(blockIdx.x) * LENGTH + query] = largest[row] * scale + log2(total[row]);
            }
        }
        UNROLL for (int e = 0; e < 8 * ACROSS; e++) result[e / 8][e % 8] *= share[e / 2 % 2];
        shared.q.send(down, result, out.of_block<T>(heads), out.row_stride, LENGTH);
    });
}

// First each warp takes rows of keys: it recomputes their weights, sums the gradients of the keys and values,
// and leaves the scores' gradient in shared memory. Then each takes rows of queries, and reads that back.
template <typename T, typename Shape, bool DROPOUT>
__global__ void __launch_bounds__(Shape::THREADS, Shape::DOWN <= 5 ? 3 : 1) attend_backward(
    Heads q, Heads k, Heads v, Heads out, Heads g, Heads grad_q, Heads grad_k, Heads grad_v, const float* logsumexp,
    Mask mask, int heads, float scale, int resident) {
    constexpr int DOWN = Shape::DOWN, ACROSS = Shape::ACROSS, LENGTH = Shape::LENGTH, THREADS = Shape::THREADS;
    struct Shared {
        SharedTiles<T, DOWN, ACROSS> q, k, v, g;
        u32 grad_scores[Shape::CAUSAL ? DOWN * (DOWN + 1) / 2 : DOWN * DOWN][4][32];
        float log_total[16 * DOWN], expected[16 * DOWN];  // the latter is each query's g · out
    };
    Shared& shared = *static_cast<Shared*>(dynamic_shared());
    auto grad_scores = [&](int query_tile, int key_tile) {
        return shared.grad_scores[(Shape::CAUSAL ? query_tile * (query_tile + 1) / 2 : query_tile * DOWN) + key_tile];
    };
    shared.q.template start_fill<THREADS>(q.of_block<T>(heads), q.row_stride, LENGTH);
    shared.k.template start_fill<THREADS>(k.of_block<T>(heads), k.row_stride, LENGTH);
    shared.v.template start_fill<THREADS>(v.of_block<T>(heads), v.row_stride, LENGTH);
    shared.g.template start_fill<THREADS>(g.of_block<T>(heads), g.row_stride, LENGTH);
    u64 stream = DROPOUT ? stream_of(mask.key, mask.site) : 0;

    // Two lanes a query: each has every other run of its row of `out`.
    constexpr int ROUNDS = (DOWN + Shape::WARPS - 1) / Shape::WARPS;
    auto own_query = [&](int round) { return 16 * (round * Shape::WARPS + int(threadIdx.y)) + lane() / 2; };
    Packed<T, 8> outputs[ROUNDS][ACROSS];
    float own_log_total[ROUNDS];
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        int query = minimum(own_query(round), LENGTH - 1);
        const T* row = out.of_block<T>(heads) + query * out.row_stride + lane() % 2 * 8;
        UNROLL for (int across = 0; across < ACROSS; across++) outputs[round][across] = fetch<8>(row + 16 * across);
        own_log_total[round] = logsumexp[i64(blockIdx.x) * LENGTH + query];
    }
    finish_copies();
    __syncthreads();
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        int query = own_query(round);
        if (query >= 16 * DOWN) continue;
        float expected = 0;
        UNROLL for (int across = 0; across < ACROSS; across++) {
            Packed<T, 8> gradient = fetch<8>(&shared.g.at[query][16 * across + lane() % 2 * 8]);
            UNROLL for (int i = 0; i < 8; i++) expected += gradient[i] * outputs[round][across][i];
        }
        expected += __shfl_xor_sync(0xffffffffu, expected, 1);
        if (lane() % 2) shared.expected[query] = expected;
        else shared.log_total[query] = query < LENGTH ? own_log_total[round] : infinity<float>();
    }
    __syncthreads();
    // Few blocks fit at once, so nothing else hides the loads of the one that will take this one's place.
    for (int row = threadIdx.y * 32 + lane(); row < LENGTH && blockIdx.x + resident < gridDim.x; row += THREADS) {
        auto ahead = [&](const Heads& array) { prefetch(array.of_block<T>(heads, resident) + row * array.row_stride); };
        ahead(q), ahead(k), ahead(v), ahead(out), ahead(g);
    }

    Shape::for_own_rows([&](int down) {
        Tile keys[ACROSS], values[ACROSS];
        UNROLL for (int across = 0; across < ACROSS; across++) {
            keys[across] = shared.k.tile(down, across), values[across] = shared.v.tile(down, across);
        }
        Sums grad_keys[ACROSS] = {}, grad_values[ACROSS] = {};
        _Pragma("unroll 1") for (int query_tile = Shape::CAUSAL ? down : 0; query_tile < DOWN; query_tile++) {
            Sums weights = {}, slopes = {};  // rows are keys, and columns queries
            UNROLL for (int across = 0; across < ACROSS; across++) {
                multiply<T>(weights, keys[across], shared.q.tile(query_tile, across));
                multiply<T>(slopes, values[across], shared.g.tile(query_tile, across));
            }
            if (Shape::has_hidden(query_tile, down)) {
                UNROLL for (int e = 0; e < 8; e++) {
                    if (Shape::is_hidden(16 * query_tile + column_of(e), 16 * down + row_of(e))) {
                        weights[e] = -infinity<float>();
                    }
                }
            }
            UNROLL for (int e = 0; e < 8; e++) {
                int query = 16 * query_tile + column_of(e), key = 16 * down + row_of(e);
                float weight = quick_exp2(weights[e] * (scale * LOG2_E) - shared.log_total[query]);
                float kept = !DROPOUT ? 1 : Shape::keeps(mask, stream, query, key) ? float(mask.scale) : 0;
                weights[e] = weight * kept;
                slopes[e] = weight * scale * (slopes[e] * kept - shared.expected[query]);
            }
            Tile dropped = rounded<T>(weights), slope_tile = rounded<T>(slopes);
            UNROLL for (int i = 0; i < 4; i++) grad_scores(query_tile, down)[i][lane()] = slope_tile.quarters[i];
            UNROLL for (int across = 0; across < ACROSS; across++) {
                multiply<T>(grad_values[across], dropped, shared.g.transposed(query_tile, across));
                multiply<T>(grad_keys[across], slope_tile, shared.q.transposed(query_tile, across));
            }
        }
        shared.v.send(down, grad_values, grad_v.of_block<T>(heads), grad_v.row_stride, LENGTH);
        shared.v.send(down, grad_keys, grad_k.of_block<T>(heads), grad_k.row_stride, LENGTH);
    });
    __syncthreads();

    Shape::for_own_rows([&](int down) {
        Sums grad_queries[ACROSS] = {};
        _Pragma("unroll 2") for (int key_tile = 0; key_tile < Shape::key_tiles(down); key_tile++) {
            Tile slopes = transposed_tile(&grad_scores(down, key_tile)[lane() / 8][lane() % 8 * 4]);
            UNROLL for (int across = 0; across < ACROSS; across++) {
                multiply<T>(grad_queries[across], slopes, shared.k.transposed(key_tile, across));
            }
        }
        shared.q.send(down, grad_queries, grad_q.of_block<T>(heads), grad_q.row_stride, LENGTH);
    });
}
