// What flash attention's backward passes share: a tile's weights and slopes, and what those need to know of each query.
#pragma once
#include "flash.cuh"

// For each tile of queries.
struct Notes { float offset[SIDE], remainder[SIDE], g_dot_result[SIDE]; };

// One query's part of `Notes`, which four lanes work out together. Making one only starts its loads.
template <typename T, typename Form> struct Note {
    static constexpr int RUNS = (Form::VALUE_WIDTH + 31) / 32;
    Packed<T, 8> g[RUNS] = {}, result[RUNS] = {};
    float logsumexp = infinity<float>(), remainder = 0;

    Note(const Params& params, const float* from, Place at, int query, int length) {
        const int row = min(query, length - 1);
        UNROLL for (int run = 0; run < RUNS; run++) {
            int column = 32 * run + lane() % 4 * 8;
            if (column >= Form::VALUE_WIDTH) continue;
            g[run] = fetch<8>(params.g.heads.row<T>(at.sample, at.head, row) + column);
            result[run] = fetch<8>(params.result.heads.row<T>(at.sample, at.head, row) + column);
        }
        from += (i64(at.sample) * params.heads + at.head) * length + row;
        if (query < length) logsumexp = *from;
        if constexpr (Form::MASK == BIAS) remainder = from[i64(params.samples) * params.heads * length];
    }

    float offset() const { return logsumexp * (Form::MASK == BIAS ? 1 : LOG2_E); }
    float g_dot_result() const {
        float dot = 0;
        UNROLL for (int i = 0; i < 8 * RUNS; i++) dot += g[i / 8][i % 8] * result[i / 8][i % 8];
        return row_sum(dot);
    }
};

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
    static RowNotes work_out(const Params& params, const float* logsumexp, Place own) {
        const int query = SIDE * own.own + row_in_square(0), length = params.sight.own_length;
        const Note<T, Form> upper(params, logsumexp, own, query, length), lower(params, logsumexp, own, query + 8, length);
        return {{upper.offset(), lower.offset()},
                {upper.remainder, lower.remainder},
                {upper.g_dot_result(), lower.g_dot_result()}};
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
template <typename T, typename Form, bool KEYS, int COUNT, typename Noted, typename Refill>
inline void recompute(Vec<float, COUNT>& weights, Vec<float, COUNT>& slopes, const Params& params, u64 noise, Turn turn,
                      Pair<T, Form> own, Pair<T, Form> theirs, const Noted& noted, Refill refill) {
    using Engine = typename Form::Engine;
    Cover<T, Form> cover(params.sight, turn.at, turn.state);
    Engine::start_dots(weights, own.a, theirs.a);
    Engine::start_dots(slopes, own.b, theirs.b);
    refill();
    Engine::template wait<1>(), pin(weights);
    cover.apply(weights, params.scale);
    UNROLL for (int i = 0; i < COUNT; i++) {
        weights[i] = weight_of<Form>(weights[i], params.scale, noted.offset(i), noted.remainder(i));
    }
    Engine::template wait<0>(), pin(slopes);
    Draws<KEYS> draws(params, noise, turn.at);
    UNROLL for (int i = 0; i < COUNT; i++) {
        bool kept = !Form::DROPOUT || draws.keeps(i);
        slopes[i] = weights[i] * fma(kept ? slopes[i] : 0, scale_for<Form>(params.dropout), -noted.g_dot_result(i));
        weights[i] = kept ? weights[i] : 0;
    }
}
