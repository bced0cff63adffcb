// A weight's gradient on the main loop of `gemm.cuh`, as `parts` of (COLUMNS, taps, INNER) that are still to be added up.
//
// It is aᵀ × b: a is the layer's input, with INNER values at each tap, and b the gradient of its COLUMNS outputs. K is their
// rows, and is split into PARTS of STEPS each, since such a result has too few tiles to fill the GPU.
#include "hopper.cuh"
#include "gemm.cuh"

// A tile is two boxes of a's values, by two of b's.
template <typename A, int INNER_, int COLUMNS_, int PARTS, int STEPS_, int CLUSTER_>
struct SplitProduct : Streamed<2, true, true> {
    static constexpr int TAPS = A::TAPS, INNER = INNER_, COLUMNS = COLUMNS_, STEPS = STEPS_, CLUSTER = CLUSTER_;
    static constexpr int DEEP = divided_up(INNER, 64);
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

    void store_part(const Sums& sums, float* parts, int, int self) const {
        UNROLL for (int i = 0; i < 4; i++) {
            int half = i / 2, inner = inner_of(half) + self / 32 * 16 + self % 32 / 4 + i % 2 * 8, own = left + self % 4 * 2;
            float* first = parts + ((i64(part) * COLUMNS + own) * TAPS + tap_of(half)) * INNER + inner;
            UNROLL for (int nth = 0; nth < 16 * BOXES; nth++) {
                int column = nth / 2 * 8 + nth % 2;
                if (inner >= INNER || own + column >= COLUMNS) continue;
                first[column * TAPS * INNER] = sums[half][nth / 2 * 4 + i % 2 * 2 + nth % 2];
            }
        }
    }
};

// On frames. A tile is 64 of b's values by 64 of a's at all taps, and a step is LINES × WIDE pixels of an image of
// DOWN × ACROSS such steps. Each warpgroup of the team has a row of taps, which are boxes side by side, one pixel apart.
template <typename Sliding, int LINES, int DOWN, int ACROSS, int INNER, int COLUMNS, int PARTS, int STEPS_> struct SplitFrames {
    using Frame = ::Frame<Sliding, LINES>;
    using Sums = Vec<Vec<float, 32 * Frame::COLUMNS>, 1>;
    static constexpr int STEPS = STEPS_, TEAM = Frame::ROWS, BOXES = 1, CLUSTER = 1, RESIDENT_BYTES = 0;
    static constexpr int A_ROOM = Frame::ROOM, A_BYTES = Frame::BYTES, B_BYTES = LINES * WIDE * PIXEL_BYTES;
    static constexpr int DEEP = INNER / 64, TILES = DEEP * divided_up(COLUMNS, 64), COUNT = PARTS * TILES;
    int part, inner, left;

    SplitFrames(u32 number) : part(number / TILES), inner(number % DEEP * 64), left(number % TILES / DEEP * 64) {}

    // The parts take the steps by turns, so that neighbours' borders are in the L2 cache. Past the last, TMA gives zeros.
    Corner corner(u32 step, int column) const {
        Corner at = corner_of(step * PARTS + part, DOWN, ACROSS, LINES);
        return {at.image, at.y, at.x, column};
    }
    void load_a(u32 to, const TensorMap& a, u32 step, Barrier arrival) const {
        load_box(to, a, Frame::around(corner(step, inner)), arrival);
    }
    void load_b(u32 to, const TensorMap& b, u32 step, int, Barrier arrival) const {
        load_box(to, b, corner(step, left), arrival);
    }

    template <typename T> static void multiply_step(Sums& sums, u32 a_at, u32 b_at, bool adds, int tap_row) {
        const u64 slopes = operand_at(b_at), pixels = operand_at(a_at + tap_row * Frame::PITCH, PIXEL_BYTES, Frame::PITCH);
        UNROLL for (int line = 0; line < LINES; line += 2) {
            u64 two_lines = advanced(slopes, line * WIDE * PIXEL_BYTES);
            multiply<T, true, true>(sums[0], two_lines, advanced(pixels, line * Frame::PITCH), adds || line);
        }
    }

    void store_part(const Sums& sums, float* parts, int tap_row, int self) const {
        int own = left + self / 32 * 16 + self % 32 / 4;
        parts += ((i64(part) * COLUMNS + own) * Sliding::TAPS + tap_row * Frame::COLUMNS) * INNER + inner + self % 4 * 2;
        UNROLL for (int i = 0; i < 16 * Frame::COLUMNS; i++) {
            if (COLUMNS % 64 && own + i % 2 * 8 >= COLUMNS) continue;
            float* to = parts + (i % 2 * 8 * Sliding::TAPS + i / 16) * INNER + i % 16 / 2 * 8;
            store(to, Vec<float, 2>{sums[0][2 * i], sums[0][2 * i + 1]});
        }
    }
};

template <typename Main>
__global__ void __launch_bounds__(Main::THREADS, 1) __cluster_dims__(Main::CLUSTER) split_gemm(
    const __grid_constant__ Sources a, const __grid_constant__ TensorMap b, float* parts) {
    const Main main;
    if (main.group == Main::CONSUMERS) main.load(a, b);
    for (int turn = 0; main.group < Main::CONSUMERS && main.has(turn); turn++) {
        typename Main::Progress own(turn);
        main.multiply_tile(turn, own, [](int) {});
        main.finish(own);
        typename Main::Job(main.job(turn)).store_part(own.sums, parts, main.member, main.self);
    }
    sync_cluster<Main::CLUSTER>();
}
