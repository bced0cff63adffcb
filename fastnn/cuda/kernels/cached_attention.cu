// Attention of one new token to a KV cache. A block takes one query head of one row.
#include "common.cuh"

constexpr int WARPS = 16;
constexpr int IN_FLIGHT = 4;  // keys that a team fetches before it needs the first

// A softmax-weighted sum that grows by one term at a time. Scores are in units of log 2.
template <typename T, int COUNT> struct RunningSoftmax {
    using R = Real<T>;
    R largest = -1e30f, total = 0;  // finite, so that two empty sums can be merged
    Vec<R, COUNT> sums = filled<COUNT>(R(0));

    void merge(R other_largest, R other_total, const Vec<R, COUNT>& other_sums) {
        R both = fmax(largest, other_largest), kept = exp2(largest - both), added = exp2(other_largest - both);
        UNROLL for (int i = 0; i < COUNT; i++) sums[i] = sums[i] * kept + other_sums[i] * added;
        total = total * kept + other_total * added;
        largest = both;
    }
};

// A team of LANES threads shares a key, and each holds ITEMS runs of V of its elements. The teams take keys in turn,
// counted from the first that is visible, so the order of the sums depends on nothing but the row's own position.
template <typename T, int V, int LANES, int ITEMS>
__global__ void __launch_bounds__(32 * WARPS) attend_to_cache(
    const T* q, const T* k, const T* v, const i64* positions, T* cache, T* out,
    i64 q_stride, i64 k_stride, i64 v_stride, int key_heads, int length, int width, int window) {
    using R = Real<T>;
    constexpr int TEAMS = 32 * WARPS / LANES, HELD = ITEMS * V;
    int head = blockIdx.x, row = blockIdx.y, group = gridDim.x / key_heads, key_head = head / group;
    int lane = threadIdx.x % LANES, team = threadIdx.x / LANES, position = positions[row];
    T* keys = cache + (i64(row) * key_heads + key_head) * length * width;
    T* values = keys + i64(gridDim.y) * key_heads * length * width;
    q += row * q_stride + head * width, k += row * k_stride + key_head * width, v += row * v_stride + key_head * width;

    // Every head of the group reads the new key from where it came, so none waits for this copy.
    for (int i = threadIdx.x; i < width && head % group == 0; i += blockDim.x) {
        keys[i64(position) * width + i] = k[i];
        values[i64(position) * width + i] = v[i];
    }

    auto part_of = [&](const T* vector) {
        Vec<Packed<T, V>, ITEMS> part = {};
        UNROLL for (int item = 0; item < ITEMS; item++) {
            if (int column = (item * LANES + lane) * V; column < width) part[item] = fetch<V>(vector + column);
        }
        return part;
    };
    auto query = part_of(q);
    R scale = R(1.4426950408889634) / sqrt(R(width));
    RunningSoftmax<T, HELD> softmax;
    for (int start = max(0, position + 1 - window); start <= position; start += TEAMS * IN_FLIGHT) {
        Vec<Packed<T, V>, ITEMS> key[IN_FLIGHT], value[IN_FLIGHT];
        UNROLL for (int n = 0; n < IN_FLIGHT; n++) {
            i64 at = start + n * TEAMS + team;
            key[n] = part_of(at < position ? keys + at * width : k);
            value[n] = part_of(at < position ? values + at * width : v);
        }
        UNROLL for (int n = 0; n < IN_FLIGHT; n++) {
            R score = 0;
            Vec<R, HELD> widened;
            UNROLL for (int i = 0; i < HELD; i++) {
                score += query[i / V][i % V] * key[n][i / V][i % V];
                widened[i] = value[n][i / V][i % V];
            }
            UNROLL for (int distance = LANES / 2; distance; distance /= 2) score += __shfl_xor_sync(~0u, score, distance);
            if (start + n * TEAMS + team <= position) softmax.merge(score * scale, 1, widened);
        }
    }

    UNROLL for (int distance = LANES; distance < 32; distance *= 2) {  // the teams of a warp
        Vec<R, HELD> sums;
        UNROLL for (int i = 0; i < HELD; i++) sums[i] = __shfl_xor_sync(~0u, softmax.sums[i], distance);
        R largest = __shfl_xor_sync(~0u, softmax.largest, distance), total = __shfl_xor_sync(~0u, softmax.total, distance);
        softmax.merge(largest, total, sums);
    }
    __shared__ R largest[WARPS], totals[WARPS], sums[WARPS][LANES * HELD];
    if (int warp = threadIdx.x / 32; threadIdx.x % 32 < LANES) {
        if (lane == 0) largest[warp] = softmax.largest, totals[warp] = softmax.total;
        UNROLL for (int i = 0; i < HELD; i++) sums[warp][(i / V * LANES + lane) * V + i % V] = softmax.sums[i];
    }
    __syncthreads();
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
        RunningSoftmax<T, 1> whole;
        UNROLL for (int warp = 0; warp < WARPS; warp++) whole.merge(largest[warp], totals[warp], {sums[warp][column]});
        out[(i64(row) * gridDim.x + head) * width + column] = narrow<T>(whole.sums[0] / whole.total);
    }
}
