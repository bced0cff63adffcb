// What a block multiplies, and how TMA loads it. A job is a tile of 128 rows, and one, two or four boxes of 64 columns.
//
// The blocks of a cluster take tiles one above the other, and each multicasts its share of b to all, since a tile of
// this size is otherwise bound by the L2 cache.
#pragma once
#include "frames.cuh"

constexpr int SIDE = 128, DEPTH = 64;  // of a tile, and of a step along K
constexpr int BOX_BYTES = 64 * 128, PAIR_BYTES = 2 * BOX_BYTES;

template <typename Count> constexpr int divided_up(Count count, int by) { return (count + by - 1) / by; }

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

// Which COUNT rows of the result a warpgroup has: the ALL rows of a matrix in order, or pixels of images of HEIGHT × WIDTH.
template <int ALL, int COUNT_> struct RowsFrom {
    static constexpr int COUNT = COUNT_;
    u32 top;

    bool has(u32 nth) const { return ALL % COUNT == 0 || top + nth < ALL; }
    u32 row(u32 nth) const { return has(nth) ? top + nth : ALL - 1; }
    u32 number() const { return top / COUNT; }
};

template <int HEIGHT, int WIDTH> struct PixelsOf {
    static constexpr int COUNT = SIDE;
    u32 tile;
    Corner at = corner_of(tile, divided_up(HEIGHT, TALL), divided_up(WIDTH, WIDE));

    bool has(u32 nth) const {
        return (HEIGHT % TALL == 0 || at.y + nth / WIDE < HEIGHT) && (WIDTH % WIDE == 0 || at.x + nth % WIDE < WIDTH);
    }
    u32 row(u32 nth) const {
        return (at.image * HEIGHT + at.y) * WIDTH + at.x + (has(nth) ? nth / WIDE * WIDTH + nth % WIDE : 0);
    }
    u32 number() const { return tile; }
};

// A job whose every stage holds 64 of K, of a and of b. The sums are two halves of 64 rows. With four boxes, each member
// of a team has one. Otherwise, where a is stored along K, they take its groups of 8 rows by turns, so that a warp's adjoin.
template <int BOXES_, bool A_BY_ROWS, bool B_BY_ROWS> struct Streamed {
    static constexpr int BOXES = BOXES_, A_ROOM = PAIR_BYTES, A_BYTES = PAIR_BYTES, B_BYTES = BOXES * BOX_BYTES;
    static constexpr int RESIDENT_BYTES = 0, TEAM = BOXES == 4 ? 2 : 1, HALVES = 2 / TEAM;
    using Sums = Vec<Vec<float, 32 * BOXES>, HALVES>;

    template <typename T> static void multiply_step(Sums& sums, u32 a_at, u32 b_at, bool adds, int member) {
        constexpr int A_SLICE = A_BY_ROWS ? 16 * 128 : 32, B_SLICE = B_BY_ROWS ? 16 * 128 : 32;
        const u64 a = operand_at(a_at + member * BOX_BYTES, 16, A_BY_ROWS ? 1024 : 1024 * HALVES);
        const u64 b = operand_at(b_at, B_BY_ROWS ? BOX_BYTES : 16);
        UNROLL for (int i = 0; i < HALVES * DEPTH / 16; i++) {
            int slice = i / HALVES, half = i % HALVES, down = half * (A_BY_ROWS ? BOX_BYTES : 1024);
            u64 left = advanced(a, down + slice * A_SLICE), right = advanced(b, slice * B_SLICE);
            multiply<T, A_BY_ROWS, B_BY_ROWS>(sums[half], left, right, adds || slice);
        }
    }
};

// a × b, forward or for the data's gradient. K is INNER values at each of A's taps. b is (N, taps, INNER) in memory or,
// if B_BY_ROWS, (INNER, taps in reverse, N): the same filters serve both. Past INNER, a is zero, so b may be anything
// finite. N is BANDS × COLUMNS: for a gate, a tile has the same columns of both halves.
// Jobs go down a PANEL of tiles across, whose share of b stays in the L2 cache, and then down the next.
template <typename A, int ROWS_, int INNER_, int COLUMNS_, int BANDS, bool B_BY_ROWS, int BOXES_, int PANEL, int CLUSTER_>
struct Product : Streamed<BOXES_, false, B_BY_ROWS> {
    static constexpr int ROWS = ROWS_, INNER = INNER_, COLUMNS = COLUMNS_, CLUSTER = CLUSTER_;
    static constexpr int WIDTH = 64 * BOXES_ / BANDS, OWN_ROWS = SIDE / Product::TEAM;
    static constexpr int DEEP = divided_up(INNER, DEPTH), STEPS = A::TAPS * DEEP;
    static constexpr int DOWN = divided_up(ROWS, CLUSTER * SIDE), ACROSS = divided_up(COLUMNS, WIDTH), COUNT = DOWN * ACROSS;
    int top, left;
    A rows = top;

    Product(u32 number) : Product(number % (PANEL * DOWN), number / (PANEL * DOWN) * PANEL) {}
    Product(u32 within, u32 first) : Product(within, first, first + PANEL <= ACROSS ? PANEL : ACROSS % PANEL) {}
    Product(u32 within, u32 first, u32 across)
        : top((within / across * CLUSTER + blockIdx.x % CLUSTER) * SIDE), left((first + within % across) * WIDTH) {}

    bool is_spare(int member) const { return ROWS % (CLUSTER * SIDE) && places(member).top >= ROWS; }  // in the last cluster
    RowsFrom<ROWS, OWN_ROWS> places(int member) const { return {u32(top + member * OWN_ROWS)}; }
    int column_of(int box) const { return left + box * 64 / WIDTH * COLUMNS + box * 64 % WIDTH; }

    void load_a(u32 to, const TensorMap& a, u32 step, Barrier arrival) const {
        rows.load(to, a, step / DEEP, step % DEEP * DEPTH, arrival);
    }

    void load_b(u32 to, const TensorMap& b, u32 step, int box, Barrier arrival) const {
        int tap = step / DEEP, inner = step % DEEP * DEPTH;
        if (B_BY_ROWS) multicast_box<CLUSTER>(to, b, inner, (A::TAPS - 1 - tap) * COLUMNS + column_of(box), arrival);
        else multicast_box<CLUSTER>(to, b, column_of(box), tap * INNER + inner, arrival);
    }
};

// A convolution on frames, to at most 64 channels. A step is 64 of the INNER channels at all taps, and all of b stays in
// shared memory. The sums are transposed, channels by pixels, since a narrow WGMMA is bound by shared memory.
template <typename Sliding, int IMAGES, int HEIGHT, int ACROSS, int INNER, int COLUMNS_> struct FramedProduct {
    using Frame = ::Frame<Sliding>;
    using Sums = Vec<Vec<float, 64>, 1>;
    static constexpr int COLUMNS = COLUMNS_, WIDTH = 64, BOXES = 1, CLUSTER = 1, STEPS = divided_up(INNER, DEPTH), left = 0;
    static constexpr int A_ROOM = Frame::ROOM, A_BYTES = Frame::BYTES, B_BYTES = 0;
    static constexpr int RESIDENT_BYTES = STEPS * Sliding::TAPS * BOX_BYTES, TEAM = 1;
    static constexpr int COUNT = IMAGES * divided_up(HEIGHT, TALL) * divided_up(ACROSS, WIDE);
    PixelsOf<HEIGHT, ACROSS> pixels;

    FramedProduct(u32 number) : pixels{number} {}
    bool is_spare(int) const { return false; }
    auto places(int) const { return pixels; }

    static void load_resident(u32 to, const TensorMap& b, Barrier arrival) {
        for (int box = 0; box < STEPS * Sliding::TAPS; box++) {
            load_box(to + box * BOX_BYTES, b, 0, box % Sliding::TAPS * INNER + box / Sliding::TAPS * DEPTH, arrival);
        }
    }

    void load_a(u32 to, const TensorMap& a, int step, Barrier arrival) const {
        load_box(to, a, Frame::around({pixels.at.image, pixels.at.y, pixels.at.x, step * DEPTH}), arrival);
    }

    template <typename T> static void multiply_step(Sums& sums, u32 a_at, u32 b_at, bool adds, int) {
        const u64 frame = operand_at(a_at, 16, Frame::PITCH), filters = operand_at(b_at);
        UNROLL for (int i = 0; i < Sliding::TAPS * DEPTH / 16; i++) {
            int tap = i / 4, slice = i % 4 * 32;
            int offset = tap / Frame::COLUMNS * Frame::PITCH + tap % Frame::COLUMNS * PIXEL_BYTES;
            multiply<T, false, false>(sums[0], advanced(filters, tap * BOX_BYTES + slice), advanced(frame, offset + slice),
                                      adds || i);
        }
    }
};
