// Self-attention over sequences short enough that one block holds a whole head in shared memory.
//
// Each array is then read once, and no sum crosses a block: the backward pass is deterministic for free.
// threadIdx.x is the lane and threadIdx.y the warp. A warp owns rows of tiles, 16 queries or keys each.
#include "heads.cuh"
#include "random.cuh"
#include "tiles.cuh"

// A mask comes as a bias of MASK_ROWS rows: none, one for all queries, or one for each.
template <int LENGTH_, int WIDTH, int WARPS_, bool CAUSAL_, int MASK_ROWS_> struct Head {
    static constexpr int LENGTH = LENGTH_, WARPS = WARPS_, THREADS = 32 * WARPS, MASK_ROWS = MASK_ROWS_;
    static constexpr int DOWN = (LENGTH + 15) / 16, ACROSS = WIDTH / 16;
    static constexpr bool CAUSAL = CAUSAL_, MASKED = MASK_ROWS > 0;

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
    static bool keeps(const Mask& mask, u64 stream, u32 head, int query, int key) {
        i64 position = mask.first + i64(head) * LENGTH * LENGTH + u32(query * LENGTH + key);
        return random_bits(stream, u32(position), u32(position >> 32)) >= mask.threshold;
    }
};

// A head's bias, which is contiguous. It is copied in whole 16-byte runs, so it may start a few values in.
template <typename T, typename Shape> struct SharedBias {
    static constexpr int LENGTH = Shape::LENGTH, VALUES = Shape::MASK_ROWS * LENGTH;
    static constexpr int PITCH = LENGTH % 16 ? LENGTH : LENGTH + 8;  // which puts the rows in different banks
    alignas(16) T at[(Shape::MASK_ROWS * PITCH + 31) / 8 * 8];

    // Returns the first value's place.
    const T* start_fill(const MaskView& view, int sample, int head) {
        const T* from = view.matrix<T>(sample, head);
        int skipped = LENGTH % 8 ? reinterpret_cast<u64>(from) / 2 % 8 : 0;
        for (int i = 8 * (threadIdx.y * 32 + lane()); i < skipped + VALUES; i += 8 * Shape::THREADS) {
            start_copy_of(at + i + i / LENGTH * (PITCH - LENGTH), from - skipped + i, 2 * min(skipped + VALUES - i, 8));
        }
        return at + skipped;
    }

    // Past the last key it gives any value.
    static float of(const T* first, int query, int key) {
        return widen(first[min(query, Shape::MASK_ROWS - 1) * PITCH + key]);
    }
};

// `logsumexp` gets each query's log₂ of the sum of its exponentials. With a mask, it is two arrays: the largest scores,
// and the rest in base 2. A blind query gets +∞.
template <typename T, typename Shape, bool DROPOUT>
__global__ void __launch_bounds__(Shape::THREADS, 2) attend(
    Heads q, Heads k, Heads v, Heads out, MaskView view, float* logsumexp, Mask mask, int heads, float scale) {
    constexpr int DOWN = Shape::DOWN, ACROSS = Shape::ACROSS, LENGTH = Shape::LENGTH;
    constexpr int CHUNK = DOWN <= 5 ? DOWN : 4;  // key tiles between updates of the running maximum
    struct Shared {
        SharedTiles<T, DOWN, ACROSS> q, k, v;
        SharedBias<T, Shape> bias;
    };
    auto own = [&](const Heads& array) { return array.row<T>(blockIdx.x / heads, blockIdx.x % heads, 0); };
    Shared& shared = *static_cast<Shared*>(dynamic_shared());
    shared.q.template start_fill<Shape::THREADS>(own(q), q.row_stride, LENGTH);
    shared.k.template start_fill<Shape::THREADS>(own(k), k.row_stride, LENGTH);
    shared.v.template start_fill<Shape::THREADS>(own(v), v.row_stride, LENGTH);
    u64 stream = DROPOUT ? stream_of(mask.key, mask.site) : 0;
    const T* bias = Shape::MASKED ? shared.bias.start_fill(view, blockIdx.x / heads, blockIdx.x % heads) : nullptr;
    const float to_base_2 = Shape::MASKED ? LOG2_E : scale * LOG2_E;  // scores with a bias are scaled before it is added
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
                UNROLL for (int e = 0; e < 8 * Shape::MASKED; e++) {
                    scores[i][e] = fma(scores[i][e], scale,
                                       shared.bias.of(bias, 16 * down + row_of(e), 16 * (first + i) + column_of(e)));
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
            float fade[2], level[2];
            UNROLL for (int row = 0; row < 2; row++) {
                raised[row] = row_max(raised[row]);
                level[row] = Shape::MASKED && raised[row] == -infinity<float>() ? 0 : raised[row];
                fade[row] = quick_exp2((largest[row] - level[row]) * to_base_2);
                largest[row] = raised[row], total[row] *= fade[row];
            }
            UNROLL for (int e = 0; e < 8 * ACROSS; e++) result[e / 8][e % 8] *= fade[e / 2 % 2];
            UNROLL for (int i = 0; i < CHUNK; i++) {
                if (first + i >= end) continue;
                UNROLL for (int e = 0; e < 8; e++) {
                    float score = scores[i][e], offset = level[e / 2 % 2];
                    float weight = quick_exp2(Shape::MASKED ? (score - offset) * to_base_2
                                                            : score * to_base_2 - offset * to_base_2);
                    total[e / 2 % 2] += weight;
                    int query = 16 * down + row_of(e), key = 16 * (first + i) + column_of(e);
                    scores[i][e] = !DROPOUT || Shape::keeps(mask, stream, blockIdx.x, query, key) ? weight : 0;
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
            bool blind = Shape::MASKED && total[row] == 0;
            share[row] = blind ? 0 : (DROPOUT ? float(mask.scale) : 1) / total[row];
            int query = 16 * down + row_of(2 * row);
            if (query >= LENGTH || lane() % 4) continue;
            float* to = logsumexp + i64(blockIdx.x) * LENGTH + query;
            if constexpr (Shape::MASKED) {
                to[0] = blind ? infinity<float>() : largest[row];
                to[i64(gridDim.x) * LENGTH] = blind ? 0 : log2(total[row]);
            } else {
                to[0] = largest[row] * to_base_2 + log2(total[row]);
            }
        }
        UNROLL for (int e = 0; e < 8 * ACROSS; e++) result[e / 8][e % 8] *= share[e / 2 % 2];
        shared.q.send(down, result, own(out), out.row_stride, LENGTH);
    });
}

struct BackwardArrays { Heads q, k, v, out, g, grad_q, grad_k, grad_v; };

// The backward pass over one head at a time: first each warp takes rows of keys, and then rows of queries.
// With LEARNED, a warp has only one row of keys, and also sums the bias's gradient for it.
template <typename T, typename Shape, bool DROPOUT, bool LEARNED> struct Backward {
    static constexpr int DOWN = Shape::DOWN, ACROSS = Shape::ACROSS, LENGTH = Shape::LENGTH, THREADS = Shape::THREADS;
    struct Shared {
        SharedTiles<T, DOWN, ACROSS> q, k, v, g;
        u32 grad_scores[Shape::CAUSAL ? DOWN * (DOWN + 1) / 2 : DOWN * DOWN][4][32];
        float offset[16 * DOWN], remainder[16 * DOWN * Shape::MASKED + 4];  // the terms of `logsumexp`
        float g_dot_out[16 * DOWN];
        SharedBias<T, Shape> bias;
    };
    const BackwardArrays& arrays;
    u32 heads, count, nth;  // of all samples' `count` heads
    Shared& shared = *static_cast<Shared*>(dynamic_shared());
    const T* bias = nullptr;
    Sums grad_bias[LEARNED ? DOWN : 1] = {};

    T* own(const Heads& array, u32 later = 0) const {
        return array.row<T>((nth + later) / heads, (nth + later) % heads, 0);
    }
    auto grad_scores(int query_tile, int key_tile) const {
        return shared.grad_scores[(Shape::CAUSAL ? query_tile * (query_tile + 1) / 2 : query_tile * DOWN) + key_tile];
    }

    void start_loading() const {
        auto fill = [&](auto& tiles, const Heads& array) {
            tiles.template start_fill<THREADS>(own(array), array.row_stride, LENGTH);
        };
        fill(shared.q, arrays.q), fill(shared.k, arrays.k), fill(shared.v, arrays.v), fill(shared.g, arrays.g);
    }

    // Two lanes a query: each has every other run of its row of `out`.
    void finish_loading(const float* logsumexp) const {
        constexpr int ROUNDS = (DOWN + Shape::WARPS - 1) / Shape::WARPS;
        auto own_query = [&](int round) { return 16 * (round * Shape::WARPS + int(threadIdx.y)) + lane() / 2; };
        Packed<T, 8> outputs[ROUNDS][ACROSS];
        float terms[ROUNDS];
        UNROLL for (int round = 0; round < ROUNDS; round++) {
            int query = minimum(own_query(round), LENGTH - 1);
            const T* row = own(arrays.out) + query * arrays.out.row_stride + lane() % 2 * 8;
            UNROLL for (int across = 0; across < ACROSS; across++) outputs[round][across] = fetch<8>(row + 16 * across);
            terms[round] = logsumexp[(i64(Shape::MASKED && lane() % 2) * count + nth) * LENGTH + query];
        }
        finish_copies();
        __syncthreads();
        UNROLL for (int round = 0; round < ROUNDS; round++) {
            int query = own_query(round);
            if (query >= 16 * DOWN) continue;
            float dot = 0;
            UNROLL for (int across = 0; across < ACROSS; across++) {
                Packed<T, 8> gradient = fetch<8>(&shared.g.at[query][16 * across + lane() % 2 * 8]);
                UNROLL for (int i = 0; i < 8; i++) dot += gradient[i] * outputs[round][across][i];
            }
            dot += __shfl_xor_sync(0xffffffffu, dot, 1);
            if (lane() % 2 == 0) shared.offset[query] = query < LENGTH ? terms[round] : infinity<float>();
            if (lane() % 2) shared.g_dot_out[query] = dot;
            if (lane() % 2 && Shape::MASKED) shared.remainder[query] = terms[round];
        }
        __syncthreads();
    }

    // Few blocks fit at once, so nothing else hides the loads of the head that will take this one's place.
    void prefetch_head(u32 later) const {
        for (int row = threadIdx.y * 32 + lane(); row < LENGTH && nth + later < count; row += THREADS) {
            auto ahead = [&](const Heads& array) { prefetch(own(array, later) + row * array.row_stride); };
            ahead(arrays.q), ahead(arrays.k), ahead(arrays.v), ahead(arrays.out), ahead(arrays.g);
        }
    }

    float weight_of(float score, float scale, int query, int key) const {
        if (!Shape::MASKED) return quick_exp2(score * (scale * LOG2_E) - shared.offset[query]);
        score = fma(score, scale, shared.bias.of(bias, query, min(key, LENGTH - 1)));
        return quick_exp2((score - shared.offset[query]) * LOG2_E - shared.remainder[query]);
    }

    // Recomputes the weights of a row of keys, sums their gradients and their values', and leaves the scores' gradient.
    void sum_for_keys(int down, const Mask& mask, u64 stream, float scale) {
        constexpr int UNROLLED = LEARNED ? DOWN : 1;  // which keeps `grad_bias` in registers
        Tile keys[ACROSS], values[ACROSS];
        UNROLL for (int across = 0; across < ACROSS; across++) {
            keys[across] = shared.k.tile(down, across), values[across] = shared.v.tile(down, across);
        }
        Sums grad_keys[ACROSS] = {}, grad_values[ACROSS] = {};
        _Pragma("unroll UNROLLED") for (int query_tile = Shape::CAUSAL && !LEARNED ? down : 0; query_tile < DOWN;
                                         query_tile++) {
            if (Shape::CAUSAL && LEARNED && query_tile < down) continue;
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
                float weight = weight_of(weights[e], scale, query, key);
                float kept = !DROPOUT ? 1 : Shape::keeps(mask, stream, nth, query, key) ? float(mask.scale) : 0;
                float slope = weight * (slopes[e] * kept - shared.g_dot_out[query]);
                if constexpr (LEARNED) grad_bias[query_tile][e] += slope;
                weights[e] = weight * kept, slopes[e] = slope * scale;
            }
            Tile dropped = rounded<T>(weights), slope_tile = rounded<T>(slopes);
            UNROLL for (int i = 0; i < 4; i++) grad_scores(query_tile, down)[i][lane()] = slope_tile.quarters[i];
            UNROLL for (int across = 0; across < ACROSS; across++) {
                multiply<T>(grad_values[across], dropped, shared.g.transposed(query_tile, across));
                multiply<T>(grad_keys[across], slope_tile, shared.q.transposed(query_tile, across));
            }
        }
        shared.v.send(down, grad_values, own(arrays.grad_v), arrays.grad_v.row_stride, LENGTH);
        shared.v.send(down, grad_keys, own(arrays.grad_k), arrays.grad_k.row_stride, LENGTH);
    }

    void sum_for_queries(int down) const {
        Sums grad_queries[ACROSS] = {};
        _Pragma("unroll 2") for (int key_tile = 0; key_tile < Shape::key_tiles(down); key_tile++) {
            Tile slopes = transposed_tile(&grad_scores(down, key_tile)[lane() / 8][lane() % 8 * 4]);
            UNROLL for (int across = 0; across < ACROSS; across++) {
                multiply<T>(grad_queries[across], slopes, shared.k.transposed(key_tile, across));
            }
        }
        shared.q.send(down, grad_queries, own(arrays.grad_q), arrays.grad_q.row_stride, LENGTH);
    }

    template <typename G> void store_grad_bias(G* to) const {
        static_assert(Shape::WARPS == DOWN);
        UNROLL for (int i = 0; i < 8 * DOWN; i++) {
            int query = i / 8 * 16 + column_of(i % 8), key = 16 * threadIdx.y + row_of(i % 8);
            if (query < LENGTH && key < LENGTH) to[query * LENGTH + key] = narrow<G>(grad_bias[i / 8][i % 8]);
        }
    }
};

template <typename Shape, bool LEARNED>
constexpr int resident_blocks = Shape::DOWN <= 4 && Shape::ACROSS <= 2 ? 4 : Shape::DOWN <= 5 ? 3 - LEARNED : 1;

// A block has one head, or with a bias that the samples share, the same head of several. `grad_bias` is (blocks, length,
// length). `resident` is about how many blocks run at once.
template <typename T, typename Shape, bool DROPOUT, bool LEARNED, typename G>
__global__ void __launch_bounds__(Shape::THREADS, resident_blocks<Shape, LEARNED>) attend_backward(
    const __grid_constant__ BackwardArrays arrays, MaskView view, const float* logsumexp, G* grad_bias, Mask mask,
    u32 heads, u32 count, float scale, u32 resident) {
    Backward<T, Shape, DROPOUT, LEARNED> pass{arrays, heads, count, blockIdx.x};
    pass.start_loading();
    u64 stream = DROPOUT ? stream_of(mask.key, mask.site) : 0;
    if constexpr (Shape::MASKED) pass.bias = pass.shared.bias.start_fill(view, blockIdx.x / heads, blockIdx.x % heads);
    for (;;) {
        pass.finish_loading(logsumexp);
        pass.prefetch_head(resident);
        Shape::for_own_rows([&](int down) { pass.sum_for_keys(down, mask, stream, scale); });
        __syncthreads();
        Shape::for_own_rows([&](int down) { pass.sum_for_queries(down); });
        if (!LEARNED || (pass.nth += gridDim.x) >= count) break;
        __syncthreads();
        pass.start_loading();
    }
    if constexpr (LEARNED) pass.store_grad_bias(grad_bias + i64(blockIdx.x) * Shape::LENGTH * Shape::LENGTH);
}
