// The template of a GEMM's prologue or epilogue. The holes are those of `fused.cu`.
#include "hopper.cuh"
#include "gemm_tile.cuh"

namespace ${name} {
${functions}
struct Arguments {
    ${members};
};

struct Loop : Arguments {
    using Index = ${index};
    using Offset = ${offset};
    static constexpr int BATCH = ${batch};  // rows that a thread fetches at once, a batch ahead of their use
    // Its column c is in the tile that has the matrix's column FIRST + c × SPREAD.
    static constexpr int COLUMNS = ${columns}, FIRST = ${first}, SPREAD = ${spread};
    static constexpr Index outer = 0;
${totals}

    struct Inputs {
${inputs}
    };

    template <typename Tile> void start_fetching(const Tile& tile, int nth) const {
        [[maybe_unused]] Index row = tile.row(nth), column = tile.first_column;
${prefetches}
    }

    // The tile has a row's values once `before(nth)` returns.
    template <typename Tile, typename Before> void run(Tile tile, Before before) {
        Inputs next[BATCH];
        auto read = [&](Index row, Inputs& in) {
${loads}
        };
        UNROLL for (int nth = 0; nth < BATCH; nth++) read(tile.row(nth), next[nth]);
${constants}
        // Unrolled, this would outgrow the instruction cache: with so few warps, nothing hides a miss there.
        _Pragma("unroll 1") for (int first = 0; first < Tile::ROWS; first += BATCH) {
            UNROLL for (int place = 0; place < BATCH; place++) {
                int nth = first + place;
                before(nth);
                Index row = tile.row(nth);
                bool live = tile.is_live(nth);
                [[maybe_unused]] Inputs in = next[place];
                if (first + BATCH < Tile::ROWS) read(tile.row(nth + BATCH), next[place]);
${passes}
            }
        }
    }

    // Leaves its share of the columns' results, from all the tiles that it has run on.
    template <typename Tile> void finish(Tile tile) {
${results}
    }
};
}
