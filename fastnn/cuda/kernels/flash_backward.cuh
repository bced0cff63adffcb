// What flash attention's backward passes share: a tile's weights and slopes, and what those need to know of each query.
#pragma once
#include "flash.cuh"

// For each tile of queries.
struct Notes { float offset[SIDE], remainder[SIDE], g_dot_result[SIDE]; };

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
            notes.offset[query] = offsets[row], notes.remainder[query] = remainders[row];
            notes.g_dot_result[query] = dots[row];
        }
    }

    template <typename T, typename Form>
    static RowNotes work_out(const Params& params, const float* logsumexp, Place own, int length) {
        RowNotes found = {};
        UNROLL for (int row = 0; row < 2; row++) {
            int wanted = SIDE * own.own + row_in_square(2 * row), query = min(wanted, length - 1);
            const T* g = params.g.heads.row<T>(own.sample, own.head, query);
            const T* result = params.result.heads.row<T>(own.sample, own.head, query);
            UNROLL for (int first = 0; first < Form::VALUE_WIDTH; first += 32) {
                int column = first + lane() % 4 * 8;
                if (column >= Form::VALUE_WIDTH) continue;
                Packed<T, 8> x = fetch<8>(g + column), y = fetch<8>(result + column);
                UNROLL for (int i = 0; i < 8; i++) found.dots[row] += x[i] * y[i];
            }
            const float* from = logsumexp + (i64(own.sample) * params.heads + own.head) * length + query;
            found.offsets[row] = wanted >= length ? infinity<float>() : *from * (Form::MASK == BIAS ? 1 : LOG2_E);
            if constexpr (Form::MASK == BIAS) found.remainders[row] = from[i64(params.samples) * params.heads * length];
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
template <typename T, typename Form, bool KEYS, typename Noted, typename Refill>
inline void recompute(Square& weights, Square& slopes, const Params& params, u64 noise, Turn turn, Pair<T, Form> own,
                      Pair<T, Form> theirs, const Noted& noted, Refill refill) {
    using Engine = typename Form::Engine;
    Cover<T, Form> cover(params.sight, turn.at, turn.state);
    Engine::start_dots(weights, own.a, theirs.a);
    Engine::start_dots(slopes, own.b, theirs.b);
    refill();
    Engine::template wait<1>(), pin(weights);
    cover.apply(weights, params.scale);
    UNROLL for (int i = 0; i < 32; i++) {
        weights[i] = weight_of<Form>(weights[i], params.scale, noted.offset(i), noted.remainder(i));
    }
    Engine::template wait<0>(), pin(slopes);
    Draws<KEYS> draws(params, noise, turn.at);
    UNROLL for (int i = 0; i < 32; i++) {
        bool kept = !Form::DROPOUT || draws.keeps(i);
        slopes[i] = weights[i] * fma(kept ? slopes[i] : 0, scale_for<Form>(params.dropout), -noted.g_dot_result(i));
        weights[i] = kept ? weights[i] : 0;
    }
}
