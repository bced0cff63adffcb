// Flash attention, with any mask, bias, window, documents, grouped heads and dropout. For Ampere and newer.
//
// Each warpgroup owns 64 positions of a head, and its block streams the other side's tiles past them. The backward
// pass runs once for the queries and once for the keys, so that every gradient is summed by one warpgroup, in order:
//
//              own a, b    their a, b    slopes × their a    weights × their b
//   queries    q, g        k, v          q's gradient
//   keys       k, v        q, g          k's gradient        v's gradient
//
// where weights = exp(own a × their aᵀ × scale − logsumexp),
// and slopes = weights × (own b × their bᵀ − g · result).
#include "flash_backward.cuh"

// With a bias, `logsumexp` is two arrays: the largest scores, and the rest in base 2. A blind query gets +∞.
template <typename T, typename Form>
__global__ void __launch_bounds__(Form::THREADS, Form::RESIDENT)
    flash_forward(const __grid_constant__ Params params, float* logsumexp) {
    using Engine = typename Form::Engine;
    using Queries = Rows<T, Form::WIDTH>;
    const Sight& sight = params.sight;
    const Place own = own_place<Form, false>(params);
    const int own_count = sight.own_length - SIDE * own.own, key_head = own.head / params.group;
    const u32 shared = aligned_shared();
    auto theirs_in = [&](int stage) { return Pair<T, Form>(shared + stage * Pair<T, Form>::BYTES); };
    auto queries_of = [&](int group) { return Queries{theirs_in(Form::STAGES).a.start + group * Queries::BYTES}; };
    const Engine engine(queries_of(Form::GROUPS).start, Form::STAGES + 1);
    const int group = own.own % Form::GROUPS;
    engine.load(Form::STAGES, Form::GROUPS * Queries::BYTES, [&](auto copier) {
        UNROLL for (int each = 0; each < Form::GROUPS; each++) {
            copier.rows(queries_of(each), params.q, own.sample, own.head, own.own - group + each);
        }
    });

    const u64 noise = stream_for<Form>(params.dropout);
    const float to_offset = Form::MASK == BIAS ? 1 : params.scale * LOG2_E;
    RowSums<Form::VALUE_WIDTH> result;
    result.pin_all();
    Vec<float, 2> largest = filled<2>(-infinity<float>()), total = {};
    auto load = [&](Place at, int stage) {
        engine.load(stage, Pair<T, Form>::BYTES, [&](auto copier) {
            theirs_in(stage).fill(copier, params.k, params.v, own.sample, key_head, at.theirs);
        });
    };
    stream<Form>(engine, Walk<Form>(sight, own, 1), load, [&](Turn turn, int stage, auto refill) {
        Place at{own.sample, own.head, own.own, turn.at.theirs};
        Cover<T, Form> cover(sight, at, turn.state);
        with_scores<Form>(sight, at.theirs, [&](auto scores) {
            constexpr int COUNT = sizeof(scores) / sizeof(float);
            Engine::start_dots(scores, queries_of(group), theirs_in(stage).a);
            refill();
            Engine::template wait<0>(), pin(scores), result.pin_all();
            cover.apply(scores, params.scale);

            Vec<float, 2> raised = largest, offset, fade;
            UNROLL for (int i = 0; i < COUNT; i++) raised[which_row(i)] = fmax(raised[which_row(i)], scores[i]);
            UNROLL for (int row = 0; row < 2; row++) {
                raised[row] = row_max(raised[row]);
                float level = raised[row] == -infinity<float>() ? 0 : raised[row];
                offset[row] = level * to_offset;
                fade[row] = quick_exp2((largest[row] - level) * (Form::MASK == BIAS ? LOG2_E : to_offset));
                largest[row] = raised[row], total[row] *= fade[row];
            }
            result.scale_rows(fade);
            Draws<false> draws(params, noise, at);
            UNROLL for (int i = 0; i < COUNT; i++) {
                float weight = weight_of<Form>(scores[i], params.scale, offset[which_row(i)], 0);
                total[which_row(i)] += weight;
                scores[i] = !Form::DROPOUT || draws.keeps(i) ? weight : 0;
            }
            result.pin_all();
            Engine::start_adding(result, sliced<T>(scores), theirs_in(stage).b);
        });
    });
    result.pin_all();

    Vec<float, 2> share;
    UNROLL for (int row = 0; row < 2; row++) {
        total[row] = row_sum(total[row]);
        bool blind = total[row] == 0;
        share[row] = blind ? 0 : scale_for<Form>(params.dropout) / total[row];
        if (lane() % 4 || row_in_square(2 * row) >= own_count) continue;
        float* to = logsumexp + (i64(own.sample) * params.heads + own.head) * sight.own_length + SIDE * own.own +
                    row_in_square(2 * row);
        if constexpr (Form::MASK == BIAS) {
            to[0] = blind ? infinity<float>() : largest[row];
            to[i64(params.samples) * params.heads * sight.own_length] = blind ? 0 : log2(total[row]);
        } else {
            to[0] = blind ? infinity<float>() : largest[row] * params.scale + log(total[row]);
        }
    }
    result.scale_rows(share);
    Engine::store(result, theirs_in(group).b, params.result, own.sample, own.head, own.own), Engine::finish();
    static_assert(Form::GROUPS <= Form::STAGES);
}

// The queries' pass fills `grad_a` and `notes`. The keys' pass fills `grad_a` if A, and `grad_b` if B: the widest heads
// have registers for only one at a time.
template <typename T, typename Form, bool KEYS, bool A, bool B>
__global__ void __launch_bounds__(Form::THREADS, Form::RESIDENT) flash_backward(
    const __grid_constant__ Params params, const float* logsumexp, void* notes) {
    using Engine = typename Form::Engine;
    const Sight& sight = params.sight;
    const Place place = own_place<Form, KEYS>(params);
    const int key_head = place.head / params.group;
    const int query_tiles = KEYS ? (sight.their_length + SIDE - 1) / SIDE : sight.own_tiles();
    const u32 shared = aligned_shared();
    auto pair = [&](int nth) { return Pair<T, Form>(shared + nth * Pair<T, Form>::BYTES); };
    auto notes_in = [&](int stage) { return pair(Form::STAGES + Form::GROUPS).a.start + stage * u32(sizeof(Notes)); };
    auto notes_for = [&](int head, int tile) {
        return static_cast<Notes*>(notes) + (i64(place.sample) * params.heads + head) * query_tiles + tile;
    };
    const Engine engine(notes_in(Form::STAGES), Form::STAGES + 1);
    const int group = place.own % Form::GROUPS;
    const Pair<T, Form> own = pair(Form::STAGES + group);
    engine.load(Form::STAGES, Form::GROUPS * own.BYTES, [&](auto copier) {
        UNROLL for (int each = 0; each < Form::GROUPS; each++) {
            int tile = place.own - group + each;
            pair(Form::STAGES + each)
                .fill(copier, KEYS ? params.k : params.q, KEYS ? params.v : params.g, place.sample, place.head, tile);
        }
    });

    RowNotes own_notes;
    if constexpr (!KEYS) {
        own_notes = RowNotes::work_out<T, Form>(params, logsumexp, place);
        if (lane() % 4 == 0 && place.own < query_tiles) own_notes.write(*notes_for(place.head, place.own));
    }
    const u64 noise = stream_for<Form>(params.dropout);
    RowSums<Form::WIDTH> sums_a;
    RowSums<Form::VALUE_WIDTH> sums_b;
    if constexpr (A) sums_a.pin_all();
    if constexpr (B) sums_b.pin_all();
    auto load = [&](Place at, int stage) {
        engine.load(stage, own.BYTES + KEYS * sizeof(Notes), [&](auto copier) {
            pair(stage).fill(copier, KEYS ? params.q : params.k, KEYS ? params.g : params.v, place.sample,
                             KEYS ? at.head : key_head, at.theirs);
            if constexpr (KEYS) copier.bytes(notes_in(stage), notes_for(at.head, at.theirs), sizeof(Notes));
        });
    };
    int heads = KEYS ? params.group : 1;
    Walk<Form> walk(sight, {place.sample, place.head * heads, place.own}, heads);
    stream<Form>(engine, walk, load, [&](Turn turn, int stage, auto refill) {
        // What never changes is taken from `place`, so that the turn needs no registers for it.
        turn.at = {place.sample, KEYS ? turn.at.head : place.head, place.own, turn.at.theirs};
        with_scores<Form>(sight, turn.at.theirs, [&](auto weights) {
            decltype(weights) slopes;
            if constexpr (KEYS) {
                ColumnNotes noted{shared_at<Notes>(notes_in(stage))};
                recompute<T, Form, KEYS>(weights, slopes, params, noise, turn, own, pair(stage), noted, refill);
            } else {
                recompute<T, Form, KEYS>(weights, slopes, params, noise, turn, own, pair(stage), own_notes, refill);
            }
            if constexpr (B) Engine::start_adding(sums_b, sliced<T>(weights), pair(stage).b);
            if constexpr (A) Engine::start_adding(sums_a, sliced<T>(slopes), pair(stage).a);
        });
    });

    if constexpr (A) {
        sums_a.pin_all(), sums_a.scale_rows(filled<2>(params.scale));
        Engine::store(sums_a, own.a, params.grad_a, place.sample, place.head, place.own);
    }
    if constexpr (B) {
        sums_b.pin_all(), sums_b.scale_rows(filled<2>(scale_for<Form>(params.dropout)));
        Engine::store(sums_b, own.b, params.grad_b, place.sample, place.head, place.own);
    }
    Engine::finish();
}

// The tiles of scores that share one tile of the bias, or one of gridDim.y parts of them.
template <typename Form> struct Sharers {
    const Sight& sight;
    Place first;
    int samples, heads, tiles, nth = blockIdx.y;

    Turn next() {
        for (; nth < samples * heads * tiles; nth += gridDim.y) {
            Place at{first.sample + nth / (heads * tiles), first.head + nth / tiles % heads, first.own + nth % tiles,
                     first.theirs};
            u32 state = sight.template state_of<Form>(at);
            if (state & SEEN) return nth += gridDim.y, Turn{at, state};
        }
        return {};
    }
};

// Fills `parts`, (gridDim.y, samples, heads, rows, keys), whose sum is the bias's gradient. Where the bias broadcasts,
// `samples` or `heads` is 1, or `rows` is one tile's.
template <typename T, typename Form, typename G>
__global__ void __launch_bounds__(128, Form::RESIDENT) flash_bias_gradient(
    const __grid_constant__ Params params, const void* notes, G* parts, int samples, int heads, int rows) {
    const Sight& sight = params.sight;
    const int keys = sight.their_length;
    const u32 across = (keys + SIDE - 1) / SIDE, down = (rows + SIDE - 1) / SIDE, matrix = blockIdx.x / (across * down);
    const Place first{int(matrix / heads), int(matrix % heads), int(blockIdx.x / across % down),
                      int(blockIdx.x % across)};
    const u32 shared = aligned_shared();
    auto pair = [&](int nth) { return Pair<T, Form>(shared + nth * Pair<T, Form>::BYTES); };
    auto notes_in = [&](int stage) { return pair(2 * Form::STAGES).a.start + stage * u32(sizeof(Notes)); };
    const typename Form::Engine engine(notes_in(Form::STAGES), Form::STAGES + 1);
    engine.load(Form::STAGES, 0, [](auto) {});  // nothing stays from turn to turn

    const u64 noise = stream_for<Form>(params.dropout);
    Square sums = {};
    auto load = [&](Place at, int stage) {
        engine.load(stage, 2 * Pair<T, Form>::BYTES + sizeof(Notes), [&](auto copier) {
            pair(2 * stage).fill(copier, params.q, params.g, at.sample, at.head, at.own);
            pair(2 * stage + 1).fill(copier, params.k, params.v, at.sample, at.head / params.group, at.theirs);
            i64 tile = (i64(at.sample) * params.heads + at.head) * sight.own_tiles() + at.own;
            copier.bytes(notes_in(stage), static_cast<const Notes*>(notes) + tile, sizeof(Notes));
        });
    };
    Sharers<Form> sharers{sight, first, params.samples / samples, params.heads / heads, sight.own_tiles() / int(down)};
    stream<Form>(engine, sharers, load, [&](Turn turn, int stage, auto refill) {
        Square weights, slopes;
        RowNotes noted = RowNotes::read(shared_at<Notes>(notes_in(stage)));
        recompute<T, Form, false>(weights, slopes, params, noise, turn, pair(2 * stage), pair(2 * stage + 1), noted,
                                  refill);
        UNROLL for (int i = 0; i < 32; i++) sums[i] += slopes[i];
    });

    G* part = parts + (i64(blockIdx.y) * samples * heads + matrix) * rows * keys;
    UNROLL for (int i = 0; i < 32; i++) {
        int row = SIDE * first.own + row_in_square(i), key = SIDE * first.theirs + column_of(i);
        if (row < rows && key < keys) part[i64(row) * keys + key] = narrow<G>(sums[i]);
    }
}
