// What a block multiplies, and how TMA loads it. A job is a tile of 128 rows, and one or two boxes of 64 columns.
//
// The blocks of a cluster take tiles one above the other, and each multicasts its share of b to all, since a tile of
// this size is otherwise bound by the L2 cache.
#pragma once
#include "hopper.cuh"
#include "window.cuh"

constexpr int SIDE = 128, DEPTH = 64;  // of a tile, and of a step along K
constexpr int BOX_BYTES = 64 * 128, PAIR_BYTES = 2 * BOX_BYTES;

constexpr int divided_up(i64 count, int by) { return (count + by - 1) / by; }

// The rows of a matrix, from `top` on.
struct Rows {
    static constexpr int TAPS = 1;
    int top;

    Rows(int top) : top(top) {}
    void load(u32 to, const TensorMap& a, int, int inner, Barrier arrival) const { load_box(to, a, top, inner, arrival); }
};

// The same in an implicit GEMM: the patches behind results of HEIGHT × WIDTH, which TMA gathers a tap at a time.
template <typename Window, int HEIGHT, int WIDTH> struct Patches {
    using Down = typename Window::Down;
    using Across = typename Window::Across;
    static constexpr int TAPS = Window::TAPS;
    Pixel first;

    Patches(int top) : first(top, HEIGHT, WIDTH) {}
    void load(u32 to, const TensorMap& a, int tap, int inner, Barrier arrival) const {
        Corner at = {first.image, Down::input(first.y, 0), Across::input(first.x, 0), inner};
        load_taps(to, a, at, tap / Across::SIZE * Down::DILATION, tap % Across::SIZE * Across::DILATION, arrival);
    }
};

// a × b, forward or for the data's gradient. K is INNER values at each of A's taps. b is (N, taps, INNER) in memory or,
// if B_BY_ROWS, (INNER, taps in reverse, N): the same filters serve both. Past INNER, a is zero, so b may be anything
// finite. N is BANDS × COLUMNS: for a gate, a tile has the same 64 columns of both halves.
template <typename A, int ROWS_, int INNER_, int COLUMNS_, int BANDS, bool B_BY_ROWS_, int CLUSTER_> struct Product {
    static constexpr int ROWS = ROWS_, INNER = INNER_, COLUMNS = COLUMNS_, CLUSTER = CLUSTER_;
    static constexpr bool A_BY_ROWS = false, B_BY_ROWS = B_BY_ROWS_;
    static constexpr int BOXES = BANDS > 1 || COLUMNS > 64 ? 2 : 1, WIDTH = 64 * BOXES / BANDS;
    static constexpr int DEEP = divided_up(INNER, DEPTH), STEPS = A::TAPS * DEEP;
    static constexpr int DOWN = divided_up(ROWS, CLUSTER * SIDE), ACROSS = divided_up(COLUMNS, WIDTH), COUNT = DOWN * ACROSS;
    // Jobs go down a panel of b that stays in the L2 cache, and then down the next.
    static constexpr int PANEL = divided_up(ACROSS, divided_up(i64(ACROSS) * STEPS * PAIR_BYTES, 8 << 20));
    int top, left;
    A rows = top;

    Product(u32 number) : Product(number % (PANEL * DOWN), number / (PANEL * DOWN) * PANEL) {}
    Product(u32 within, u32 first) : Product(within, first, first + PANEL <= ACROSS ? PANEL : ACROSS % PANEL) {}
    Product(u32 within, u32 first, u32 across)
        : top((within / across * CLUSTER + blockIdx.x % CLUSTER) * SIDE), left((first + within % across) * WIDTH) {}

    int column_of(int box) const { return left + box * (BANDS > 1 ? COLUMNS : 64); }

    void load_a(u32 to, const TensorMap& a, u32 step, Barrier arrival) const {
        rows.load(to, a, step / DEEP, step % DEEP * DEPTH, arrival);
    }

    void load_b(u32 to, const TensorMap& b, u32 step, int box, Barrier arrival) const {
        int tap = step / DEEP, inner = step % DEEP * DEPTH;
        if (B_BY_ROWS) multicast_box<CLUSTER>(to, b, inner, (A::TAPS - 1 - tap) * COLUMNS + column_of(box), arrival);
        else multicast_box<CLUSTER>(to, b, column_of(box), tap * INNER + inner, arrival);
    }
};

// aᵀ × b, a weight's gradient: a is the layer's input, with INNER values at each tap, and b the gradient of its COLUMNS
// outputs. K is their rows, and is split into PARTS of STEPS each, since such a result has too few tiles to fill the GPU.
template <typename A, int INNER_, int COLUMNS_, int PARTS, int STEPS_, int CLUSTER_> struct SplitProduct {
    static constexpr int TAPS = A::TAPS, INNER = INNER_, COLUMNS = COLUMNS_, STEPS = STEPS_, CLUSTER = CLUSTER_;
    static constexpr bool A_BY_ROWS = true, B_BY_ROWS = true;
    static constexpr int BOXES = 2, DEEP = divided_up(INNER, 64);
    static constexpr int DOWN = divided_up(TAPS * DEEP, 2 * CLUSTER), ACROSS = divided_up(COLUMNS, 64 * BOXES);
    static constexpr int COUNT = PARTS * DOWN * ACROSS;
    u32 part, first_box, left;

    SplitProduct(u32 number)
        : part(number / (DOWN * ACROSS)), first_box((number / ACROSS % DOWN * CLUSTER + blockIdx.x % CLUSTER) * 2),
          left(number % ACROSS * 64 * BOXES) {}

    // Of the tile's upper or lower half. One past the last tap lies past its values, where TMA gives zeros.
    int tap_of(int half) const { return first_box + half < TAPS * DEEP ? (first_box + half) / DEEP : TAPS - 1; }
    int inner_of(int half) const { return (first_box + half - tap_of(half) * DEEP) * 64; }

    void load_a(u32 to, const TensorMap& a, u32 step, Barrier arrival) const {
        const A rows((part * STEPS + step) * DEPTH);
        UNROLL for (int half = 0; half < 2; half++) rows.load(to + half * BOX_BYTES, a, tap_of(half), inner_of(half), arrival);
    }

    void load_b(u32 to, const TensorMap& b, u32 step, int box, Barrier arrival) const {
        multicast_box<CLUSTER>(to, b, (part * STEPS + step) * DEPTH, left + 64 * box, arrival);
    }
};
