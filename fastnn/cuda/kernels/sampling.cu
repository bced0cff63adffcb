// Choosing a token from a row of logits, as `ops/sampling.py` does. A block takes one row.
#include "rows.cuh"

using Block = Row<1, 1024, 1>;
constexpr int RUN = 8;  // rows of `scores` are padded to whole runs

// Floats as unsigned integers in the same order, so that a bisection ends after 32 halvings.
inline float float_ranked(u32 rank) { return __uint_as_float(rank & 0x80000000u ? rank ^ 0x80000000u : ~rank); }

// The greatest cut for which `measure`, summed over the values from the cut on, reaches `goal`. It is one of the values.
template <typename Measure> inline float cut_for(const float* values, int count, float goal, Measure measure) {
    u32 rank = 0;
    for (u32 bit = 1u << 31; bit; bit >>= 1) {
        float cut = float_ranked(rank | bit), sum = 0;
        _Pragma("unroll 4") for (int at = threadIdx.x * RUN; at < count; at += Block::LANES * RUN) {
            Vec<float, RUN> run = load<RUN>(values + at);
            UNROLL for (int i = 0; i < RUN; i++) sum += run[i] >= cut ? measure(run[i]) : 0;
        }
        if (Block::combine<Sum>(sum) >= goal) rank |= bit;
    }
    return float_ranked(rank);
}

// The first place at which the running sum of the weights from `cut` on passes the share `draw` of their total.
// Each thread sums a stretch of them. Only thread 0 gets the answer.
inline int place_drawn(const float* weights, int count, float cut, double draw) {
    __shared__ float stretches[Block::LANES];
    int stretch = (count / RUN + Block::LANES - 1) / Block::LANES * RUN;
    float sum = 0;
    for (int at = threadIdx.x * stretch; at < min(int(threadIdx.x + 1) * stretch, count); at += RUN) {
        Vec<float, RUN> run = load<RUN>(weights + at);
        UNROLL for (int i = 0; i < RUN; i++) sum += run[i] >= cut ? run[i] : 0;
    }
    stretches[threadIdx.x] = sum;
    double goal = draw * Block::combine<Sum>(double(sum));
    if (threadIdx.x) return 0;
    auto first_past = [&](const float* terms, int length, float least) {
        int last = 0;  // rounding may leave the goal just out of reach
        for (int i = 0; i < length; i++) {
            if (terms[i] < least || terms[i] == 0) continue;
            if (last = i; goal < terms[i]) break;
            goal -= terms[i];
        }
        return last;
    };
    int start = first_past(stretches, Block::LANES, 0) * stretch;
    return start + first_past(weights + start, min(stretch, count - start), cut);
}

// `scores` is scratch memory, with rows of `padded`. It is null at a temperature of 0.
template <typename T, int V>
__global__ void __launch_bounds__(Block::THREADS) choose_tokens(
    const T* logits, const double* draw, bool* seen, float* scores, i64* out,
    i64 stride, int vocabulary, int padded, float penalty, float temperature, int top_k, float top_p) {
    logits += blockIdx.x * stride, seen += i64(blockIdx.x) * vocabulary;
    if (scores) scores += i64(blockIdx.x) * padded;
    float best = -infinity<float>();
    int token = vocabulary;
    _Pragma("unroll 4") for (int at = threadIdx.x * V; at < padded; at += Block::LANES * V) {
        auto run = at < vocabulary ? fetch<V>(logits + at) : Packed<T, V>{};
        UNROLL for (int i = 0; i < V; i++) {
            float score = at + i < vocabulary ? float(run[i]) : -infinity<float>();
            if (penalty != 1 && at + i < vocabulary && seen[at + i]) score = score > 0 ? score / penalty : score * penalty;
            if (score > best) token = at + i;
            best = maximum(best, score);
            if (scores) scores[at + i] = score;
        }
    }
    float largest = Block::combine<Max>(best);
    if (!isfinite(largest)) {
        if (threadIdx.x == 0) out[blockIdx.x] = -1;
        return;
    }
    if (!scores) {
        token = Block::combine<Min>(i64(best == largest ? token : vocabulary));
    } else {
        float least = top_k < vocabulary ? cut_for(scores, padded, top_k, [](float) { return 1.0f; }) : -infinity<float>();
        float total = 0;
        for (int at = threadIdx.x * RUN; at < padded; at += Block::LANES * RUN) {
            Vec<float, RUN> run = load<RUN>(scores + at);
            UNROLL for (int i = 0; i < RUN; i++) total += run[i] = run[i] < least ? 0 : expf((run[i] - largest) / temperature);
            store(scores + at, run);
        }
        total = Block::combine<Sum>(total);
        float cut = top_p < 1 ? cut_for(scores, padded, top_p * total, [](float weight) { return weight; }) : 0;
        token = place_drawn(scores, padded, cut, *draw);
    }
    if (threadIdx.x == 0) out[blockIdx.x] = token, seen[token] = true;
}
