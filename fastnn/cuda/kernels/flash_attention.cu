// Flash attention, with any mask, bias, window, documents, grouped heads and dropout. For Ampere and newer.
//
// Each warpgroup owns 64 positions of a head, and its block streams the other side's tiles past them. The backward
// pass runs once for the queries and once for the keys, so that every gradient is summed by one warpgroup, in order:
//
//              own a, b    their a, b    slopes × their a    weights × their b
//   queries    q, g        k, v          q's gradient
//   keys       k, v        q, g          k's gradient        v's gradient
//
// where weights = exp(own a × their aᵀ × scale − logsumexp), and slopes = weights × (own b × their bᵀ − g · result).
#include "flash_masks.cuh"
#include "heads.cuh"
#include "random.cuh"

// A block has GROUPS warpgroups, and RESIDENT blocks are to fit on a multiprocessor.
template <typename Gemm_, int WIDTH_, int VALUE_WIDTH_, MaskKind MASK_, bool DOCUMENTS_, bool DROPOUT_, int GROUPS_, int STAGES_, int RESIDENT_>
struct FlashForm {
    using Gemm = Gemm_;
    static constexpr MaskKind MASK = MASK_;
    static constexpr bool DOCUMENTS = DOCUMENTS_, DROPOUT = DROPOUT_;
    static constexpr int WIDTH = WIDTH_, VALUE_WIDTH = VALUE_WIDTH_, GROUPS = GROUPS_, STAGES = STAGES_, RESIDENT = RESIDENT_;
    static constexpr int THREADS = 128 * GROUPS;
};

struct Problem {
    Heads q, k, v, result, g;
    Sight sight;
    Mask dropout;
    int samples, heads, group;  // `group` query heads share a key head
    float scale;
};

// What the queries' pass leaves for the later passes, for each tile of queries.
struct Notes { float offset[SIDE], remainder[SIDE], g_dot_result[SIDE]; };

// A tile of q or k, and one of g or v, in shared memory.
template <typename T, typename Form> struct Pair {
    static constexpr int BYTES = Rows<T, Form::WIDTH>::BYTES + Rows<T, Form::VALUE_WIDTH>::BYTES;
    Rows<T, Form::WIDTH> a;
    Rows<T, Form::VALUE_WIDTH> b;

    explicit Pair(u32 start) : a{start}, b{start + a.BYTES} {}

    template <int THREADS> void start_fill(const Heads& as, const Heads& bs, int sample, int head, int tile, int length) const {
        a.template start_fill<THREADS>(as.row<T>(sample, head, SIDE * tile), as.row_stride, length - SIDE * tile);
        b.template start_fill<THREADS>(bs.row<T>(sample, head, SIDE * tile), bs.row_stride, length - SIDE * tile);
    }
};

inline void start_fill_notes(u32 to, const Notes* from) {
    if (16 * threadIdx.x < sizeof(Notes)) start_copy(&shared_at<u8>(to + 16 * threadIdx.x), from->offset + 4 * threadIdx.x, true);
}

// Calls load(turn, stage) for each turn, and compute(turn, stage) once that has arrived.
template <typename Form, typename Turns, typename Load, typename Compute> inline void stream(Turns turns, Load load, Compute compute) {
    Turn turn = turns.next();
    if (turn.state) load(turn.at, 0);
    for (int stage = 0; turn.state; stage = Form::STAGES - 1 - stage) {
        Turn next = turns.next();
        finish_copies(), Form::Gemm::publish();
        __syncthreads();
        if (Form::STAGES == 2 && next.state) load(next.at, 1 - stage);
        compute(turn, stage);
        if (Form::STAGES == 1 && next.state) __syncthreads(), load(next.at, 0);
        turn = next;
    }
    finish_copies();
    __syncthreads();
}

// The warpgroup's own tile. Under a causal mask, the blocks with the most work start first.
template <typename Form, bool KEYS> inline Place own_place(const Problem& problem) {
    u32 blocks = (problem.sight.own_tiles() + Form::GROUPS - 1) / Form::GROUPS, heads = problem.heads / (KEYS ? problem.group : 1);
    u32 block = KEYS ? blockIdx.x % blocks : blocks - 1 - blockIdx.x % blocks, head = blockIdx.x / blocks;
    return {int(head / heads), int(head % heads), int(block) * Form::GROUPS + warpgroup()};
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

// With a bias, `logsumexp` is two arrays: the largest scores, and the rest in base 2. A blind query gets +∞.
template <typename T, typename Form>
__global__ void __launch_bounds__(Form::THREADS, Form::RESIDENT) flash_forward(const __grid_constant__ Problem problem, float* logsumexp) {
    using Gemm = typename Form::Gemm;
    using Queries = Rows<T, Form::WIDTH>;
    const Sight& sight = problem.sight;
    const Place own = own_place<Form, false>(problem);
    const int own_count = sight.own_length - SIDE * own.own, key_head = own.head / problem.group;
    const u32 shared = aligned_shared();
    auto theirs_in = [&](int stage) { return Pair<T, Form>(shared + stage * Pair<T, Form>::BYTES); };
    Queries queries{theirs_in(Form::STAGES).a.start + warpgroup() * Queries::BYTES};
    queries.template start_fill<128>(problem.q.row<T>(own.sample, own.head, SIDE * own.own), problem.q.row_stride, own_count);

    const u64 noise = stream_for<Form>(problem.dropout);
    const float to_offset = Form::MASK == BIAS ? 1 : problem.scale * LOG2_E;
    RowSums<Form::VALUE_WIDTH> result;
    Vec<float, 2> largest = filled<2>(-infinity<float>()), total = {};
    auto load = [&](Place at, int stage) {
        theirs_in(stage).template start_fill<Form::THREADS>(problem.k, problem.v, own.sample, key_head, at.theirs, sight.their_length);
    };
    stream<Form>(Walk<Form>(sight, own.sample, own.head, 1, own.own), load, [&](Turn turn, int stage) {
        Place at{own.sample, own.head, own.own, turn.at.theirs};
        Cover<T, Form> cover(sight, at, turn.state);
        Square scores;
        Gemm::start_dots(scores, queries, theirs_in(stage).a);
        Gemm::template wait<0>(), pin(scores);
        cover.apply(scores, problem.scale);

        Vec<float, 2> raised = largest, offset, fade;
        UNROLL for (int i = 0; i < 32; i++) raised[which_row(i)] = fmax(raised[which_row(i)], scores[i]);
        UNROLL for (int row = 0; row < 2; row++) {
            raised[row] = row_max(raised[row]);
            float level = raised[row] == -infinity<float>() ? 0 : raised[row];
            offset[row] = level * to_offset;
            fade[row] = quick_exp2((largest[row] - level) * (Form::MASK == BIAS ? LOG2_E : to_offset));
            largest[row] = raised[row], total[row] *= fade[row];
        }
        result.scale_rows(fade);
        Draws<false> draws(problem, noise, at);
        UNROLL for (int i = 0; i < 32; i++) {
            float weight = weight_of<Form>(scores[i], problem.scale, offset[which_row(i)], 0);
            total[which_row(i)] += weight;
            scores[i] = !Form::DROPOUT || draws.keeps(i) ? weight : 0;
        }
        Gemm::start_adding(result, sliced<T>(scores), theirs_in(stage).b);
        Gemm::template wait<0>(), result.pin_all();
    });

    Vec<float, 2> share;
    UNROLL for (int row = 0; row < 2; row++) {
        total[row] = row_sum(total[row]);
        bool blind = total[row] == 0;
        share[row] = blind ? 0 : scale_for<Form>(problem.dropout) / total[row];
        if (lane() % 4 || row_in_square(2 * row) >= own_count) continue;
        float* to = logsumexp + (i64(own.sample) * problem.heads + own.head) * sight.own_length + SIDE * own.own + row_in_square(2 * row);
        if constexpr (Form::MASK == BIAS) {
            to[0] = blind ? infinity<float>() : largest[row];
            to[i64(problem.samples) * problem.heads * sight.own_length] = blind ? 0 : log2(total[row]);
        } else {
            to[0] = blind ? infinity<float>() : largest[row] * problem.scale + log(total[row]);
        }
    }
    result.scale_rows(share);
    T* to = problem.result.row<T>(own.sample, own.head, SIDE * own.own);
    theirs_in(warpgroup()).b.send(result, to, problem.result.row_stride, own_count);
    static_assert(Form::GROUPS <= Form::STAGES);
}

// A thread's part of `Notes`, where its rows are queries.
struct RowNotes {
    Vec<float, 2> offsets, remainders, dots;

    float offset(int i) const { return offsets[which_row(i)]; }
    float remainder(int i) const { return remainders[which_row(i)]; }
    float g_dot_result(int i) const { return dots[which_row(i)]; }

    static RowNotes read(const Notes& notes) {
        auto own = [](const float* values) { return Vec<float, 2>{values[row_in_square(0)], values[row_in_square(2)]}; };
        return {own(notes.offset), own(notes.remainder), own(notes.g_dot_result)};
    }

    void write(Notes& notes) const {
        UNROLL for (int row = 0; row < 2; row++) {
            int query = row_in_square(2 * row);
            notes.offset[query] = offsets[row], notes.remainder[query] = remainders[row], notes.g_dot_result[query] = dots[row];
        }
    }

    template <typename T, typename Form> static RowNotes work_out(const Problem& problem, const float* logsumexp, Place own) {
        RowNotes found = {};
        int length = problem.sight.own_length;
        UNROLL for (int row = 0; row < 2; row++) {
            int wanted = SIDE * own.own + row_in_square(2 * row), query = min(wanted, length - 1);
            const T *g = problem.g.row<T>(own.sample, own.head, query), *result = problem.result.row<T>(own.sample, own.head, query);
            UNROLL for (int first = 0; first < Form::VALUE_WIDTH; first += 32) {
                int column = first + lane() % 4 * 8;
                if (column >= Form::VALUE_WIDTH) continue;
                Packed<T, 8> x = fetch<8>(g + column), y = fetch<8>(result + column);
                UNROLL for (int i = 0; i < 8; i++) found.dots[row] += x[i] * y[i];
            }
            const float* from = logsumexp + (i64(own.sample) * problem.heads + own.head) * length + query;
            found.offsets[row] = wanted >= length ? infinity<float>() : *from * (Form::MASK == BIAS ? 1 : LOG2_E);
            if constexpr (Form::MASK == BIAS) found.remainders[row] = from[i64(problem.samples) * problem.heads * length];
        }
        found.dots = {row_sum(found.dots[0]), row_sum(found.dots[1])};
        return found;
    }
};

// Where its columns are queries, a thread reads them from shared memory, two at a time.
struct ColumnNotes {
    const Notes& notes;

    static float own(const float* values, int i) { return fetch<2>(values + column_of(i & ~1))[i % 2]; }
    float offset(int i) const { return own(notes.offset, i); }
    float remainder(int i) const { return own(notes.remainder, i); }
    float g_dot_result(int i) const { return own(notes.g_dot_result, i); }
};

// One tile's weights, after dropout but for its scale, and the gradient of its scores.
template <typename T, typename Form, bool KEYS, typename Noted>
inline void recompute(Square& weights, Square& slopes, const Problem& problem, u64 noise, Turn turn, Pair<T, Form> own,
                      Pair<T, Form> theirs, const Noted& noted) {
    using Gemm = typename Form::Gemm;
    Cover<T, Form> cover(problem.sight, turn.at, turn.state);
    Gemm::start_dots(weights, own.a, theirs.a);
    Gemm::start_dots(slopes, own.b, theirs.b);
    Gemm::template wait<1>(), pin(weights);
    cover.apply(weights, problem.scale);
    UNROLL for (int i = 0; i < 32; i++) weights[i] = weight_of<Form>(weights[i], problem.scale, noted.offset(i), noted.remainder(i));
    Gemm::template wait<0>(), pin(slopes);
    Draws<KEYS> draws(problem, noise, turn.at);
    UNROLL for (int i = 0; i < 32; i++) {
        bool kept = !Form::DROPOUT || draws.keeps(i);
        slopes[i] = weights[i] * fma(kept ? slopes[i] : 0, scale_for<Form>(problem.dropout), -noted.g_dot_result(i));
        weights[i] = kept ? weights[i] : 0;
    }
}

// The queries' pass fills `grad_a` and `notes`. The keys' pass fills `grad_a` if A, and `grad_b` if B: the widest heads
// have registers for only one at a time.
template <typename T, typename Form, bool KEYS, bool A, bool B>
__global__ void __launch_bounds__(Form::THREADS, Form::RESIDENT) flash_backward(
    const __grid_constant__ Problem problem, Heads grad_a, Heads grad_b, const float* logsumexp, void* notes) {
    using Gemm = typename Form::Gemm;
    const Sight& sight = problem.sight;
    const Place place = own_place<Form, KEYS>(problem);
    const int key_head = place.head / problem.group, query_tiles = KEYS ? (sight.their_length + SIDE - 1) / SIDE : sight.own_tiles();
    const u32 shared = aligned_shared();
    auto pair = [&](int nth) { return Pair<T, Form>(shared + nth * Pair<T, Form>::BYTES); };
    auto notes_in = [&](int stage) { return pair(Form::STAGES + Form::GROUPS).a.start + stage * u32(sizeof(Notes)); };
    auto notes_for = [&](int head, int tile) {
        return static_cast<Notes*>(notes) + (i64(place.sample) * problem.heads + head) * query_tiles + tile;
    };
    const Pair<T, Form> own = pair(Form::STAGES + warpgroup());
    own.template start_fill<128>(KEYS ? problem.k : problem.q, KEYS ? problem.v : problem.g, place.sample, place.head, place.own, sight.own_length);

    RowNotes own_notes;
    if constexpr (!KEYS) {
        own_notes = RowNotes::work_out<T, Form>(problem, logsumexp, place);
        if (lane() % 4 == 0 && place.own < query_tiles) own_notes.write(*notes_for(place.head, place.own));
    }
    const u64 noise = stream_for<Form>(problem.dropout);
    RowSums<Form::WIDTH> sums_a;
    RowSums<Form::VALUE_WIDTH> sums_b;
    auto load = [&](Place at, int stage) {
        pair(stage).template start_fill<Form::THREADS>(
            KEYS ? problem.q : problem.k, KEYS ? problem.g : problem.v, place.sample, KEYS ? at.head : key_head, at.theirs, sight.their_length);
        if constexpr (KEYS) start_fill_notes(notes_in(stage), notes_for(at.head, at.theirs));
    };
    int heads = KEYS ? problem.group : 1;
    stream<Form>(Walk<Form>(sight, place.sample, place.head * heads, heads, place.own), load, [&](Turn turn, int stage) {
        turn.at = {place.sample, KEYS ? turn.at.head : place.head, place.own, turn.at.theirs};  // frees the turn's registers
        Square weights, slopes;
        if constexpr (KEYS) {
            recompute<T, Form, KEYS>(weights, slopes, problem, noise, turn, own, pair(stage), ColumnNotes{shared_at<Notes>(notes_in(stage))});
        } else {
            recompute<T, Form, KEYS>(weights, slopes, problem, noise, turn, own, pair(stage), own_notes);
        }
        if constexpr (B) Gemm::start_adding(sums_b, sliced<T>(weights), pair(stage).b);
        if constexpr (A) Gemm::start_adding(sums_a, sliced<T>(slopes), pair(stage).a);
        Gemm::template wait<0>();
        if constexpr (B) sums_b.pin_all();
        if constexpr (A) sums_a.pin_all();
    });

    int first = SIDE * place.own;
    if constexpr (A) {
        sums_a.scale_rows(filled<2>(problem.scale));
        own.a.send(sums_a, grad_a.row<T>(place.sample, place.head, first), grad_a.row_stride, sight.own_length - first);
    }
    if constexpr (B) {
        sums_b.scale_rows(filled<2>(scale_for<Form>(problem.dropout)));
        own.b.send(sums_b, grad_b.row<T>(place.sample, place.head, first), grad_b.row_stride, sight.own_length - first);
    }
}

// The tiles of scores that share one tile of the bias, or one of gridDim.y parts of them.
template <typename Form> struct Sharers {
    const Sight& sight;
    Place first;
    int samples, heads, tiles, nth = blockIdx.y;

    Turn next() {
        for (; nth < samples * heads * tiles; nth += gridDim.y) {
            Place at{first.sample + nth / (heads * tiles), first.head + nth / tiles % heads, first.own + nth % tiles, first.theirs};
            u32 state = sight.template state_of<Form>(at);
            if (state & SEEN) return nth += gridDim.y, Turn{at, state};
        }
        return {};
    }
};

// Fills `parts`, (gridDim.y, samples, heads, rows, keys), whose sum is the bias's gradient. Where the bias broadcasts,
// `samples` or `heads` is 1, or `rows` is one tile's.
template <typename T, typename Form>
__global__ void __launch_bounds__(128, Form::RESIDENT) flash_bias_gradient(
    const __grid_constant__ Problem problem, const void* notes, float* parts, int samples, int heads, int rows) {
    const Sight& sight = problem.sight;
    const int keys = sight.their_length;
    const u32 across = (keys + SIDE - 1) / SIDE, down = (rows + SIDE - 1) / SIDE, matrix = blockIdx.x / (across * down);
    const Place first{int(matrix / heads), int(matrix % heads), int(blockIdx.x / across % down), int(blockIdx.x % across)};
    const u32 shared = aligned_shared();
    auto pair = [&](int nth) { return Pair<T, Form>(shared + nth * Pair<T, Form>::BYTES); };
    auto notes_in = [&](int stage) { return pair(2 * Form::STAGES).a.start + stage * u32(sizeof(Notes)); };

    const u64 noise = stream_for<Form>(problem.dropout);
    Square sums = {};
    auto load = [&](Place at, int stage) {
        pair(2 * stage).template start_fill<128>(problem.q, problem.g, at.sample, at.head, at.own, sight.own_length);
        pair(2 * stage + 1).template start_fill<128>(problem.k, problem.v, at.sample, at.head / problem.group, at.theirs, keys);
        i64 tile = (i64(at.sample) * problem.heads + at.head) * sight.own_tiles() + at.own;
        start_fill_notes(notes_in(stage), static_cast<const Notes*>(notes) + tile);
    };
    Sharers<Form> sharers{sight, first, problem.samples / samples, problem.heads / heads, sight.own_tiles() / int(down)};
    stream<Form>(sharers, load, [&](Turn turn, int stage) {
        Square weights, slopes;
        RowNotes noted = RowNotes::read(shared_at<Notes>(notes_in(stage)));
        recompute<T, Form, false>(weights, slopes, problem, noise, turn, pair(2 * stage), pair(2 * stage + 1), noted);
        UNROLL for (int i = 0; i < 32; i++) sums[i] += slopes[i];
    });

    float* part = parts + (i64(blockIdx.y) * samples * heads + matrix) * rows * keys;
    UNROLL for (int i = 0; i < 32; i++) {
        int row = SIDE * first.own + row_in_square(i), key = SIDE * first.theirs + column_of(i);
        if (row < rows && key < keys) part[i64(row) * keys + key] = sums[i];
    }
}
