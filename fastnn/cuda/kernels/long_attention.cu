// Attention's backward pass for heads of width 64 and any length. For Hopper cards.
//
// A block owns 64 positions of a head, and streams the other side past them. The kernel runs once for the queries
// and then once for the keys, so that every gradient is summed by one block, in order:
//
//                own a, b    their a, b    out_a = slopes × their a    third
//   queries      q, g        k, v          q's gradient                the result, which is read
//   keys         k, v        q, g          k's gradient                v's gradient = weights × their b
//
// where weights = exp(own a × their aᵀ × scale − log total), and slopes = weights × (own b × their bᵀ − g · result).
#include "hopper.cuh"

constexpr int SIDE = 64, TILE_BYTES = SIDE * 128, STAGES = 3;

// What the queries' pass leaves for the keys' pass, for each tile of queries.
struct Notes { float log2_total[SIDE], g_dot_result[SIDE]; };

// Shared memory, from a 1,024-byte boundary. The keys' pass has no third tile to read, and keeps its notes there.
struct Layout {
    u32 start;
    u32 own(int which) const { return start + which * TILE_BYTES; }
    u32 theirs(int turn, int which) const { return own(3 + turn % STAGES * 2 + which); }
    u32 notes(int turn) const { return own(2) + turn % STAGES * sizeof(Notes); }
    Barrier own_filled() const { return {own(3 + 2 * STAGES)}; }
    Barrier filled(int turn) const { return {own_filled().address + 8 + 8 * (turn % STAGES)}; }
};

// A 64 × 64 matrix over a warpgroup's registers: as float32 sums, and as four 16-bit slices of 16 columns.
using Sums = Vec<float, 32>;
using Slices = Vec<Vec<u32, 4>, 4>;

inline int row_of(int element) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + (element & 2) * 4; }
inline int column_of(int element) { return element / 4 * 8 + threadIdx.x % 4 * 2 + element % 2; }

inline void put_slices(u32 tile, const Slices& slices) {
    int row = threadIdx.x / 32 * 16 + threadIdx.x % 16, half = threadIdx.x % 32 / 16;
    UNROLL for (int slice = 0; slice < 4; slice++) store_quarters_at<false>(swizzled(tile, row, 2 * slice + half), slices[slice]);
}

template <typename T> inline Slices rounded(const Sums& sums, float scale = 1) {
    Slices slices;
    UNROLL for (int i = 0; i < 16; i++) slices[i / 4][i % 4] = narrow_pair<T>(sums[2 * i] * scale, sums[2 * i + 1] * scale);
    return slices;
}

// Starts sums = own × theirsᵀ. `own` cannot stay in registers: see `multiply`.
template <typename T> inline void start_product(Sums& sums, u32 own, u32 theirs) {
    begin_products();
    UNROLL for (int slice = 0; slice < 4; slice++) {
        multiply<T, false, false>(sums, advanced(operand_at(own), 32 * slice), advanced(operand_at(theirs), 32 * slice), slice);
    }
    commit_products();
}

// Starts sums += a × theirs.
template <typename T> inline void start_adding(Sums& sums, const Slices& a, u32 theirs) {
    begin_products();
    UNROLL for (int slice = 0; slice < 4; slice++) {
        multiply<T, true>(sums, a[slice], advanced(operand_at(theirs), 16 * 128 * slice), true);
    }
    commit_products();
}

// The dot products of this thread's two rows.
template <typename T> inline Vec<float, 2> row_dots(u32 first, u32 second) {
    Vec<float, 2> dots = {};
    UNROLL for (int i = 0; i < 4; i++) {
        int row = row_of(i & 2), run = threadIdx.x % 4 * 2 + i % 2;
        auto x = shared_at<Packed<T, 8>>(swizzled(first, row, run)), y = shared_at<Packed<T, 8>>(swizzled(second, row, run));
        UNROLL for (int at = 0; at < 8; at++) dots[i / 2] += x[at] * y[at];
    }
    UNROLL for (int i = 0; i < 4; i++) dots[i % 2] += __shfl_xor_sync(0xffffffffu, dots[i % 2], 1 + i / 2);
    return dots;
}

// The grid is (tiles, own heads, batch), and `group` query heads share a key head.
template <typename T, bool CAUSAL, bool KEYS>
__global__ void __launch_bounds__(128, KEYS ? 2 : 3) attend_long_backward(
    const __grid_constant__ TensorMap own_a, const __grid_constant__ TensorMap own_b,
    const __grid_constant__ TensorMap their_a, const __grid_constant__ TensorMap their_b,
    const __grid_constant__ TensorMap out_a, const __grid_constant__ TensorMap third, const float* logsumexp, void* notes,
    int length, int group, float scale) {
    Layout shared{aligned_shared()};
    int tiles = gridDim.x, tile = KEYS ? blockIdx.x : tiles - 1 - blockIdx.x;  // the longest work starts first
    int first = CAUSAL && KEYS ? tile : 0, last = CAUSAL && !KEYS ? tile : tiles - 1;
    int turns = (last + 1 - first) * (KEYS ? group : 1);
    auto notes_for = [&](int head, int queries) {
        return static_cast<Notes*>(notes) + (i64(blockIdx.z) * gridDim.y * (KEYS ? group : 1) + head) * tiles + queries;
    };
    int ordered = 0, next_tile = first, next_head = KEYS ? blockIdx.y * group : blockIdx.y / group;
    auto order_next = [&] {
        if (threadIdx.x == 0 && ordered < turns) {
            Barrier filled = shared.filled(ordered);
            Corner theirs{int(blockIdx.z), next_head, next_tile * SIDE};
            filled.arrive_expecting(2 * TILE_BYTES + KEYS * sizeof(Notes));
            load_box(shared.theirs(ordered, 0), their_a, theirs, filled);
            load_box(shared.theirs(ordered, 1), their_b, theirs, filled);
            if constexpr (KEYS) load_bytes(shared.notes(ordered), notes_for(next_head, next_tile), sizeof(Notes), filled);
        }
        ordered++;
        if (next_tile++ == last) next_tile = first, next_head++;
    };
    Corner own{int(blockIdx.z), int(blockIdx.y), tile * SIDE};
    if (threadIdx.x == 0) {
        shared.own_filled().init(1);
        for (int stage = 0; stage < STAGES; stage++) shared.filled(stage).init(1);
        publish_shared();
        shared.own_filled().arrive_expecting((KEYS ? 2 : 3) * TILE_BYTES);
        load_box(shared.own(0), own_a, own, shared.own_filled());
        load_box(shared.own(1), own_b, own, shared.own_filled());
        if constexpr (!KEYS) load_box(shared.own(2), third, own, shared.own_filled());
    }
    for (int stage = 0; stage < STAGES - 1; stage++) order_next();

    Vec<float, 2> log2_total, g_dot_result;  // for this thread's two queries
    UNROLL for (int i = 0; i < 2 * !KEYS; i++) {
        int query = own.x + row_of(2 * i);  // one past the end gets weights of 0
        i64 at = (i64(blockIdx.z) * gridDim.y + blockIdx.y) * length + query;
        log2_total[i] = query < length ? logsumexp[at] * LOG2_E : infinity<float>();
    }
    __syncthreads();
    shared.own_filled().wait(0);
    if constexpr (!KEYS) {
        g_dot_result = row_dots<T>(shared.own(1), shared.own(2));
        Notes* left = notes_for(blockIdx.y, tile);
        UNROLL for (int i = 0; i < 2; i++) {
            if (threadIdx.x % 4) continue;
            left->log2_total[row_of(2 * i)] = log2_total[i], left->g_dot_result[row_of(2 * i)] = g_dot_result[i];
        }
    }

    Sums weights = {}, slopes = {}, grad_a = {}, grad_v = {};
    pin(weights), pin(slopes), pin(grad_a);
    if constexpr (KEYS) pin(grad_v);
    for (int turn = 0, theirs = first; turn < turns; turn++, theirs = theirs == last ? first : theirs + 1) {
        shared.filled(turn).wait(turn / STAGES % 2);
        start_product<T>(weights, shared.own(0), shared.theirs(turn, 0));
        start_product<T>(slopes, shared.own(1), shared.theirs(turn, 1));
        wait_for_products<1>();
        pin(weights);
        __syncthreads();  // all have finished with the turn before this one
        order_next();

        if (KEYS ? CAUSAL && theirs == tile : theirs == last) {
            UNROLL for (int i = 0; i < 32; i++) {
                int query = KEYS ? column_of(i) : row_of(i), key = KEYS ? row_of(i) : column_of(i);
                if (CAUSAL ? key > query : theirs * SIDE + key >= length) weights[i] = -infinity<float>();
            }
        }
        const Notes& noted = shared_at<Notes>(shared.notes(turn));
        UNROLL for (int i = 0; i < 32; i++) {
            float total = KEYS ? fetch<2>(noted.log2_total + column_of(i & ~1))[i % 2] : log2_total[i / 2 % 2];
            weights[i] = quick_exp2(fma(weights[i], scale * LOG2_E, -total));
        }
        if constexpr (KEYS) start_adding<T>(grad_v, rounded<T>(weights), shared.theirs(turn, 1));
        wait_for_products<KEYS>();
        pin(slopes);
        UNROLL for (int i = 0; i < 32; i++) {
            float dot = KEYS ? fetch<2>(noted.g_dot_result + column_of(i & ~1))[i % 2] : g_dot_result[i / 2 % 2];
            slopes[i] = weights[i] * (slopes[i] - dot);
        }
        start_adding<T>(grad_a, rounded<T>(slopes), shared.theirs(turn, 0));
    }
    wait_for_products<0>();
    pin(grad_a);
    if constexpr (KEYS) pin(grad_v);

    __syncthreads();
    put_slices(shared.own(0), rounded<T>(grad_a, scale));
    if constexpr (KEYS) put_slices(shared.own(1), rounded<T>(grad_v));
    publish_shared();
    __syncthreads();
    if (threadIdx.x == 0) {
        store_box(out_a, own, shared.own(0));
        if constexpr (KEYS) store_box(third, own, shared.own(1));
        wait_until_stores_are_done();
    }
}
