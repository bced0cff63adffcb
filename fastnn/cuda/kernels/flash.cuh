// What flash attention's kernels share: their settings, their loop, and dropout.
#pragma once
#include "flash_masks.cuh"
#include "random.cuh"

// A block has GROUPS warpgroups and STAGES tiles of theirs, and RESIDENT blocks are to fit on a multiprocessor.
// With OVERLAP, which takes more registers, a turn's last GEMMs run on into the next turn.
template <template <int> typename Engine_, int WIDTH_, int VALUE_WIDTH_, MaskKind MASK_, bool DOCUMENTS_, bool DROPOUT_,
          int GROUPS_, int STAGES_, int RESIDENT_, bool OVERLAP_>
struct FlashForm {
    static constexpr MaskKind MASK = MASK_;
    static constexpr bool DOCUMENTS = DOCUMENTS_, DROPOUT = DROPOUT_, OVERLAP = OVERLAP_;
    static constexpr int WIDTH = WIDTH_, VALUE_WIDTH = VALUE_WIDTH_, GROUPS = GROUPS_, STAGES = STAGES_, RESIDENT = RESIDENT_;
    static constexpr int THREADS = 128 * GROUPS;
    using Engine = Engine_<THREADS>;
};

struct Problem {
    Operand q, k, v, result, g, grad_a, grad_b;
    Sight sight;
    Mask dropout;
    int samples, heads, group;  // `group` query heads share a key head
    float scale;
};

// A tile of q or k, and one of g or v, in shared memory.
template <typename T, typename Form> struct Pair {
    static constexpr int BYTES = Rows<T, Form::WIDTH>::BYTES + Rows<T, Form::VALUE_WIDTH>::BYTES;
    Rows<T, Form::WIDTH> a;
    Rows<T, Form::VALUE_WIDTH> b;

    explicit Pair(u32 start) : a{start}, b{start + a.BYTES} {}

    template <typename Copier> void fill(Copier copier, const Operand& as, const Operand& bs, int sample, int head, int tile) const {
        copier.rows(a, as, sample, head, tile), copier.rows(b, bs, sample, head, tile);
    }
};

// Calls load(place, stage) for each turn, and compute(turn, stage, refill) once that has arrived. `compute` starts its
// first GEMMs, waits for those of the turn before, and calls refill(), which so costs no time on the tensor cores.
// The block's own tiles are on their way into the slot after the stages.
template <typename Form, typename Turns, typename Load, typename Compute>
inline void stream(const typename Form::Engine& engine, Turns turns, Load load, Compute compute) {
    constexpr int STAGES = Form::STAGES;
    auto order = [&](Turn turn, int stage) {
        if (turn.state) load(turn.at, stage);
        return turn;
    };
    Turn turn = order(turns.next(), 0), next;
    if constexpr (STAGES == 3) next = order(turns.next(), 1);
    engine.await(STAGES, 0);
    for (int stage = 0, round = 0; turn.state;) {
        Turn coming = turns.next();
        engine.await(stage, round);
        compute(turn, stage, [&] {
            if constexpr (STAGES > 1) engine.release(), order(coming, stage ? stage - 1 : STAGES - 1);
        });
        if constexpr (!Form::OVERLAP) Form::Engine::template wait<0>();
        if constexpr (STAGES == 1) __syncthreads(), order(coming, 0);
        turn = STAGES == 3 ? next : coming, next = coming;
        if (++stage == STAGES) stage = 0, round++;
    }
    Form::Engine::template wait<0>();
    __syncthreads();
}

// The warpgroup's own tile. Under a causal mask, the blocks with the most work start first.
template <typename Form, bool KEYS> inline Place own_place(const Problem& problem) {
    u32 blocks = (problem.sight.own_tiles() + Form::GROUPS - 1) / Form::GROUPS, heads = problem.heads / (KEYS ? problem.group : 1);
    u32 block = KEYS ? blockIdx.x % blocks : blocks - 1 - blockIdx.x % blocks, head = blockIdx.x / blocks;
    return {int(head / heads), int(head % heads), int(block) * Form::GROUPS + warpgroup<Form>()};
}

// The draws of dropout on the whole array of weights, but that a head's positions all share their high word.
template <bool KEYS> struct Draws {
    u64 stream;
    u32 low[2], high, step, threshold;

    Draws(const Problem& problem, u64 stream, Place at) : stream(stream), threshold(problem.dropout.threshold << 8) {
        const Sight& sight = problem.sight;
        i64 first = problem.dropout.first + (i64(at.sample) * problem.heads + at.head) * sight.own_length * sight.their_length;
        high = first >> 32, step = KEYS ? sight.own_length : 1;
        UNROLL for (int row = 0; row < 2; row++) {
            u32 own = SIDE * at.own + row_in_square(2 * row), theirs = SIDE * at.theirs + column_of(0);
            low[row] = u32(first) + own * (KEYS ? 1 : sight.their_length) + theirs * step;
        }
    }

    bool keeps(int i) const { return random_word(stream, low[which_row(i)] + (i / 4 * 8 + i % 2) * step, high) >= threshold; }
};

template <typename Form> inline u64 stream_for(const Mask& dropout) { return Form::DROPOUT ? stream_of(dropout.key, dropout.site) : 0; }
template <typename Form> inline float scale_for(const Mask& dropout) { return Form::DROPOUT ? float(dropout.scale) : 1; }

// exp(score − offset − remainder). Without a bias, the score is yet to be scaled, and the offset is in base 2.
template <typename Form> inline float weight_of(float score, float scale, float offset, float remainder) {
    if constexpr (Form::MASK == BIAS) return quick_exp2(fma(score - offset, LOG2_E, -remainder));
    else return quick_exp2(fma(score, scale * LOG2_E, -offset));
}
