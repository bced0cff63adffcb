// What flash attention's kernels share: their settings, their loop, and dropout.
#pragma once
#include "flash_masks.cuh"
#include "random.cuh"

// A block has GROUPS warpgroups and STAGES tiles of theirs, and RESIDENT blocks are to fit on a multiprocessor.
// With a THIN_END, their last tile has at most 16 positions, as after a class token.
template <template <int> typename Engine_, int WIDTH_, int VALUE_WIDTH_, MaskKind MASK_, bool DOCUMENTS_, bool DROPOUT_,
          bool THIN_END_, int GROUPS_, int STAGES_, int RESIDENT_>
struct FlashForm {
    static constexpr MaskKind MASK = MASK_;
    static constexpr bool DOCUMENTS = DOCUMENTS_, DROPOUT = DROPOUT_, THIN_END = THIN_END_;
    static constexpr int WIDTH = WIDTH_, VALUE_WIDTH = VALUE_WIDTH_, GROUPS = GROUPS_, STAGES = STAGES_;
    static constexpr int RESIDENT = RESIDENT_;
    static constexpr int THREADS = 128 * GROUPS;
    using Engine = Engine_<THREADS>;
};

struct Params {
    Operand q, k, v, result, g, grad_a, grad_b;
    Sight sight;
    Mask dropout;
    int samples, heads, group;  // `group` query heads share a key head
    float scale;
    u32 swath;
};

// A tile of q or k, and one of g or v, in shared memory.
template <typename T, typename Form> struct Pair {
    static constexpr int BYTES = Rows<T, Form::WIDTH>::BYTES + Rows<T, Form::VALUE_WIDTH>::BYTES;
    Rows<T, Form::WIDTH> a;
    Rows<T, Form::VALUE_WIDTH> b;

    explicit Pair(u32 start) : a{start}, b{start + a.BYTES} {}

    template <typename Copier>
    void fill(Copier copier, const Operand& as, const Operand& bs, int sample, int head, int tile) const {
        copier.rows(a, as, sample, head, tile), copier.rows(b, bs, sample, head, tile);
    }
};

// Calls load(place, stage) for each turn, and compute(turn, stage, refill) once that has arrived. `compute` starts its
// first GEMMs and then calls refill(), which so costs no time on the tensor cores.
// The block's own tiles are on their way into the slot after the stages.
template <typename Form, typename Turns, typename Load, typename Compute>
inline void stream(const typename Form::Engine& engine, Turns turns, Load load, Compute compute) {
    constexpr int STAGES = Form::STAGES;
    Turn turn = turns.next();
    if (turn.state) load(turn.at, 0);
    engine.await(STAGES, 0);
    for (u32 nth = 0; turn.state; nth++) {
        Turn next = turns.next();
        engine.await(nth % STAGES, nth / STAGES);
        compute(turn, nth % STAGES, [&] {
            if (STAGES == 2 && next.state) engine.release(), load(next.at, 1 - nth % 2);
        });
        Form::Engine::template wait<0>();
        if (STAGES == 1 && next.state) __syncthreads(), load(next.at, 0);
        turn = next;
    }
    __syncthreads();
}

// Calls compute(scores) with room for those of one of their tiles.
template <typename Form, typename Compute> inline void with_scores(const Sight& sight, int theirs, Compute compute) {
    if constexpr (Form::THIN_END) {
        Strip scores;
        if (SIDE * (theirs + 1) > sight.their_length) return compute(scores);
    }
    Square scores;
    compute(scores);
}

// The warpgroup's own tile. Under a causal mask the blocks with the most work start first, so that none is left to run
// alone at the end. That order holds within each swath of heads, which is as many as the L2 cache can serve.
template <typename Form, bool KEYS> inline Place own_place(const Params& params) {
    u32 blocks = (params.sight.own_tiles() + Form::GROUPS - 1) / Form::GROUPS;
    u32 heads = params.heads / (KEYS ? params.group : 1);
    u32 first = blockIdx.x / (blocks * params.swath) * params.swath;
    u32 swath = min(params.swath, params.samples * heads - first);
    u32 nth = blockIdx.x - first * blocks, head = first + nth % swath;
    u32 block = KEYS ? nth / swath : blocks - 1 - nth / swath;
    return {int(head / heads), int(head % heads), int(block) * Form::GROUPS + warpgroup<Form>()};
}

// The draws of dropout on the whole array of weights, but that a head's positions all share their high word.
template <bool KEYS> struct Draws {
    u64 stream;
    u32 low[2], high, step, threshold;

    Draws(const Params& params, u64 stream, Place at) : stream(stream), threshold(params.dropout.threshold << 8) {
        const Sight& sight = params.sight;
        i64 first =
            params.dropout.first + (i64(at.sample) * params.heads + at.head) * sight.own_length * sight.their_length;
        high = first >> 32, step = KEYS ? sight.own_length : 1;
        UNROLL for (int row = 0; row < 2; row++) {
            u32 own = SIDE * at.own + row_in_square(2 * row), theirs = SIDE * at.theirs + column_of(0);
            low[row] = u32(first) + own * (KEYS ? 1 : sight.their_length) + theirs * step;
        }
    }

    bool keeps(int i) const {
        return random_word(stream, low[which_row(i)] + past_first(i) * step, high) >= threshold;
    }
};

template <typename Form> inline u64 stream_for(const Mask& dropout) {
    return Form::DROPOUT ? stream_of(dropout.key, dropout.site) : 0;
}
template <typename Form> inline float scale_for(const Mask& dropout) { return Form::DROPOUT ? float(dropout.scale) : 1; }

// exp(score − offset − remainder). Without a bias, the score is yet to be scaled, and the offset is in base 2.
template <typename Form> inline float weight_of(float score, float scale, float offset, float remainder) {
    if constexpr (Form::MASK == BIAS) return quick_exp2(fma(score - offset, LOG2_E, -remainder));
    else return quick_exp2(fma(score, scale * LOG2_E, -offset));
}
