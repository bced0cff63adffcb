// One unit of a recurrent layer, for one sample: its arithmetic, and its place in the sequence's arrays.
//
// A gate is the sum of two shares: the `given` one, from the input, and its `own`, from the last hidden state. Gates are
// kept from before their activation, since 16 bits cannot tell a sigmoid of 0.998 from 1.
#pragma once
#include "special.cuh"

template <typename R> struct State { R hidden, cell; };

// `advance` moves the state on. `retreat` turns the state's gradient into the earlier state's, but for what reaches that
// through the weight. The part of the earlier state that it needs, if any, is EARLIER. A BIASED cell does not
// just add the two shares, so its own has a bias and a gradient to itself.
enum Earlier { NOTHING, HIDDEN, CELL };

// Within 2e-7 of tanh, which is plenty for 16-bit results.
template <typename T> inline Real<T> squash(Real<T> x) {
    if constexpr (is_half<T>) return 2 * sigmoid(2 * x) - 1;
    else return tanh(x);
}

template <typename T> struct Lstm {
    using R = Real<T>;
    static constexpr int GATES = 4, KEPT = 4;
    static constexpr Earlier EARLIER = CELL;
    static constexpr bool BIASED = false;

    static Vec<R, KEPT> advance(State<R>& state, Vec<R, GATES> given, Vec<R, GATES> own) {
        UNROLL for (int gate = 0; gate < GATES; gate++) own[gate] += given[gate];
        state.cell = sigmoid(own[1]) * state.cell + sigmoid(own[0]) * squash<T>(own[2]);
        state.hidden = sigmoid(own[3]) * squash<T>(state.cell);
        return own;
    }

    static void retreat(State<R>& g, Vec<R, KEPT> kept, R earlier, Vec<R, GATES>& given, Vec<R, GATES>& own) {
        R admit = sigmoid(kept[0]), keep = sigmoid(kept[1]), fresh = squash<T>(kept[2]), show = sigmoid(kept[3]);
        R squashed = squash<T>(keep * earlier + admit * fresh);
        R g_cell = g.cell + g.hidden * (show * (1 - squashed * squashed));
        given = own = {g_cell * (fresh * admit * (1 - admit)), g_cell * (earlier * keep * (1 - keep)),
                       g_cell * (admit * (1 - fresh * fresh)), g.hidden * (squashed * show * (1 - show))};
        g = {0, g_cell * keep};
    }
};

template <typename T> struct Gru {
    using R = Real<T>;
    static constexpr int GATES = 3, KEPT = 4;
    static constexpr Earlier EARLIER = HIDDEN;
    static constexpr bool BIASED = true;

    static Vec<R, KEPT> advance(State<R>& state, Vec<R, GATES> given, Vec<R, GATES> own) {
        R reset = given[0] + own[0], keep = given[1] + own[1], proposal = given[2] + sigmoid(reset) * own[2];
        R fresh = squash<T>(proposal);
        state.hidden = fresh + sigmoid(keep) * (state.hidden - fresh);
        return {reset, keep, proposal, own[2]};
    }

    static void retreat(State<R>& g, Vec<R, KEPT> kept, R earlier, Vec<R, GATES>& given, Vec<R, GATES>& own) {
        R reset = sigmoid(kept[0]), keep = sigmoid(kept[1]), fresh = squash<T>(kept[2]);
        R g_proposal = g.hidden * ((1 - keep) * (1 - fresh * fresh));
        given = {g_proposal * (kept[3] * reset * (1 - reset)), g.hidden * ((earlier - fresh) * keep * (1 - keep)),
                 g_proposal};
        own = {given[0], given[1], g_proposal * reset};
        g.hidden *= keep;
    }
};

template <typename T, bool RELU> struct Rnn {
    using R = Real<T>;
    static constexpr int GATES = 1, KEPT = 1;
    static constexpr Earlier EARLIER = NOTHING;
    static constexpr bool BIASED = false;

    static Vec<R, KEPT> advance(State<R>& state, Vec<R, GATES> given, Vec<R, GATES> own) {
        own[0] += given[0];
        state.hidden = RELU ? maximum(own[0], R(0)) : squash<T>(own[0]);
        return own;
    }

    static void retreat(State<R>& g, Vec<R, KEPT> kept, R, Vec<R, GATES>& given, Vec<R, GATES>& own) {
        R squashed = squash<T>(kept[0]);
        given = own = {g.hidden * (RELU ? R(kept[0] > 0) : 1 - squashed * squashed)};
        g.hidden = 0;
    }
};

// Contiguous arrays, named as in `ops/recurrent.py`. Those that a pass or a cell has no use for are null.
struct Sequence {
    const void *given, *bias, *g;
    const bool* active;
    void *hidden, *cell, *kept, *grad_own, *grad_given, *grad_hidden, *grad_cell;
    int steps, batch, width;
};

// One unit of one sample, in arrays of (steps, batch, PARTS, width).
struct Spot {
    int sample, unit, batch, width;

    bool exists() const { return sample < batch && unit < width; }
    i64 index(int step, int parts, int part) const {
        return i64(step) * (batch * parts * width) + ((sample * parts + part) * width + unit);
    }

    template <typename T> T& in(const void* array, int step) const { return ((T*)array)[index(step, 1, 0)]; }
    template <typename T, int PARTS> Vec<T, PARTS> read(const void* array, int step) const {
        Vec<T, PARTS> values;
        UNROLL for (int part = 0; part < PARTS; part++) {
            values[part] = static_cast<const T*>(array)[index(step, PARTS, part)];
        }
        return values;
    }
    template <typename T, int PARTS> void read_ahead(const void* array, int step) const {
        UNROLL for (int part = 0; part < PARTS; part++) prefetch(static_cast<const T*>(array) + index(step, PARTS, part));
    }
    template <typename T, typename R, int PARTS> void write(void* array, int step, Vec<R, PARTS> values) const {
        UNROLL for (int part = 0; part < PARTS; part++) {
            static_cast<T*>(array)[index(step, PARTS, part)] = narrow<T>(values[part]);
        }
    }
    bool is_active(const Sequence& sequence, int step) const {
        return !sequence.active || sequence.active[i64(step) * batch + sample];
    }
};

template <typename T, int PARTS> inline Vec<Real<T>, PARTS> widened(Vec<T, PARTS> values) {
    Vec<Real<T>, PARTS> wide;
    UNROLL for (int part = 0; part < PARTS; part++) wide[part] = widen(values[part]);
    return wide;
}

// A step is `read`, `take` and `write`, so that a persistent kernel can do other things in between.
// A unit that reads nothing stays at zero.
template <typename T, typename Cell> struct ForwardUnit {
    using R = Real<T>;
    Spot spot;
    State<R> state = {};
    Vec<T, Cell::GATES> given = {}, bias = {};
    Vec<R, Cell::KEPT> kept;
    bool active = false;

    void begin_at(const Sequence& sequence, int step) {
        state.hidden = widen(spot.in<T>(sequence.hidden, step));
        if constexpr (Cell::EARLIER == CELL) state.cell = spot.in<R>(sequence.cell, step);
        if (Cell::BIASED && sequence.bias) {
            bias = Spot{0, spot.unit, 1, spot.width}.read<T, Cell::GATES>(sequence.bias, 0);
        }
    }
    void read(const Sequence& sequence, int step) {
        given = spot.read<T, Cell::GATES>(sequence.given, step), active = spot.is_active(sequence, step);
    }
    void read_ahead(const Sequence& sequence, int step) const { spot.read_ahead<T, Cell::GATES>(sequence.given, step); }
    void take(Vec<R, Cell::GATES> own) {
        UNROLL for (int gate = 0; gate < Cell::GATES && Cell::BIASED; gate++) own[gate] += widen(bias[gate]);
        State<R> next = state;
        kept = Cell::advance(next, widened(given), own);
        if (active) state = next;
    }
    void write(const Sequence& sequence, int step) const {
        spot.in<T>(sequence.hidden, step + 1) = narrow<T>(state.hidden);
        if constexpr (Cell::EARLIER == CELL) spot.in<R>(sequence.cell, step + 1) = state.cell;
        spot.write<T>(sequence.kept, step, kept);
    }
};

template <typename T, typename Cell> struct BackwardUnit {
    using R = Real<T>;
    Spot spot;
    State<R> grad = {};
    T g = {}, hidden = {};
    R cell = 0;
    Vec<T, Cell::KEPT> kept = {};
    Vec<R, Cell::GATES> given, own;
    bool active = false;

    // Between launches, the states' gradients wait where they will end up.
    void resume(const Sequence& sequence) {
        grad.hidden = spot.in<R>(sequence.grad_hidden, 0);
        if constexpr (Cell::EARLIER == CELL) grad.cell = spot.in<R>(sequence.grad_cell, 0);
    }
    void leave(const Sequence& sequence) const {
        spot.in<R>(sequence.grad_hidden, 0) = grad.hidden;
        if constexpr (Cell::EARLIER == CELL) spot.in<R>(sequence.grad_cell, 0) = grad.cell;
    }
    void read(const Sequence& sequence, int step) {
        g = spot.in<T>(sequence.g, step), active = spot.is_active(sequence, step);
        kept = spot.read<T, Cell::KEPT>(sequence.kept, step);
        if constexpr (Cell::EARLIER == HIDDEN) hidden = spot.in<T>(sequence.hidden, step);
        if constexpr (Cell::EARLIER == CELL) cell = spot.in<R>(sequence.cell, step);
    }
    void read_ahead(const Sequence& sequence, int step) const {
        spot.read_ahead<T, 1>(sequence.g, step), spot.read_ahead<T, Cell::KEPT>(sequence.kept, step);
        if constexpr (Cell::EARLIER == HIDDEN) spot.read_ahead<T, 1>(sequence.hidden, step);
        if constexpr (Cell::EARLIER == CELL) spot.read_ahead<R, 1>(sequence.cell, step);
    }
    void take(R through_weight) {
        grad.hidden += widen(g) + through_weight;
        State<R> next = grad;
        Cell::retreat(next, widened(kept), Cell::EARLIER == CELL ? cell : widen(hidden), given, own);
        if (active) grad = next;
        else given = own = {};
    }
    void write(const Sequence& sequence, int step) const {
        spot.write<T>(sequence.grad_own, step, own);
        if constexpr (Cell::BIASED) spot.write<T>(sequence.grad_given, step, given);
    }
};
