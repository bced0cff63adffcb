// How the threads of a generated kernel share out (outer, rows, columns). `cuda/codegen.py` writes what they do there.
//
// A block is LANES threads across and DOWN deep. A thread keeps ITEMS runs of V neighbouring columns, so what belongs
// to a column (a sum, a scale) stays in registers as it walks down the rows. With WHOLE_ROWS the lanes hold a whole row
// between them, so that it is read once however many passes it takes; LANES is then a power of two or whole warps.
#pragma once
#include "random.cuh"
#include "rows.cuh"
#include "special.cuh"

template <typename Index, i64 COLUMNS, int V, int LANES, int DOWN, int ITEMS, bool WHOLE_ROWS, bool OUTER> struct Tile {
    static constexpr i64 SPAN = i64(LANES) * ITEMS * V, TILES = (COLUMNS + SPAN - 1) / SPAN;
    static constexpr int THREADS = LANES * DOWN;

    Index rows, outer = 0, first_column;
    u32 parts, part;  // blocks down a column, and which of them this is
    bool inside;      // whether this thread has any column
    bool is_top = threadIdx.y == 0;

    Tile(Index rows, u32 parts) : rows(rows), parts(parts), part(blockIdx.x / u32(TILES)) {
        if constexpr (OUTER) outer = part / parts, part %= parts;
        first_column = Index(blockIdx.x % u32(TILES)) * Index(SPAN) + threadIdx.x * V;
        inside = COLUMNS % (LANES * V) == 0 || first_column < COLUMNS;
        if (!inside && !WHOLE_ROWS) first_column = 0;
    }

    // Call visit(item, column) for this thread's runs. Rows too long for the registers are a loop.
    template <typename Visit> void each(Visit visit) const {
        _Pragma("unroll (ITEMS <= 8 ? ITEMS : 4)") for (int item = 0; item < ITEMS; item++) {
            Index column = first_column + Index(item) * (LANES * V);
            if (!WHOLE_ROWS || (item + 1) * i64(LANES * V) <= COLUMNS || column < COLUMNS) visit(item, column);
        }
    }

    // Call use(row, live, read(row)) for this thread's rows, with DEPTH reads in flight before the first use. Past the
    // end, a thread repeats the last row and is not `live`: it must still take part in `across`.
    // A REVERSED walk starts where the kernel before it ended, on what is still in the L2 cache.
    template <int DEPTH, bool REVERSED, typename Read, typename Use> void for_rows(Read read, Use use) const {
        auto placed = [&](Index row) { return outer * rows + (REVERSED ? rows - 1 - row : row); };
        Index end = inside || WHOLE_ROWS ? rows : 0;
        for (Index base = Index(part) * (DOWN * DEPTH); base < end; base += Index(parts) * (DOWN * DEPTH)) {
            if (DEPTH > 1 && base + DOWN * DEPTH <= rows) {
                decltype(read(base)) held[DEPTH];
                UNROLL for (int i = 0; i < DEPTH; i++) held[i] = read(placed(base + i * DOWN + threadIdx.y));
                UNROLL for (int i = 0; i < DEPTH; i++) use(placed(base + i * DOWN + threadIdx.y), true, held[i]);
                continue;
            }
            _Pragma("unroll 1") for (int i = 0; i < DEPTH && base + i * DOWN < rows; i++) {
                Index own = base + i * DOWN + threadIdx.y, row = placed(own < rows ? own : rows - 1);
                auto held = read(row);
                use(row, DOWN == 1 || own < rows, held);
            }
        }
    }

    // The row that this thread reads next, in a walk that is not reversed and has one row in flight, or else the same.
    Index row_after(Index row) const { return row - outer * rows + parts * DOWN < rows ? row + parts * DOWN : row; }

    // Combine along the row. Every thread of the block must call it, and gets the result.
    template <typename How, typename R> static R across(R value) { return combine_lanes<How, LANES, DOWN>(value); }

    // Combine down the block, in a fixed order. The top threads get the result.
    template <typename How, typename R, int N> static Vec<R, N> down(Vec<R, N> values) {
        return combined<How, DOWN, LANES>(values, threadIdx.y, threadIdx.x);
    }

    // Combine over the block. Its first thread gets the result.
    template <typename How, typename R> static R whole(R value) {
        return combined<How, THREADS, 1>(Vec<R, 1>{value}, threadIdx.y * LANES + threadIdx.x, 0)[0];
    }

    // Where this block leaves its share of a column's result. A second kernel adds them up, so no atomics are needed.
    i64 place_of_part(Index column) const { return (i64(outer) * parts + part) * COLUMNS + column; }

    // In that second kernel, whose rows are the parts. Only latency counts, so all of a thread's loads go out at once.
    template <typename How, typename R> R own_parts(const R* shares) const {
        R total = How::template start<R>();
        for (Index base = threadIdx.y; base < rows; base += 8 * DOWN) {
            R held[8];
            UNROLL for (int i = 0; i < 8; i++) {
                Index row = base + i * DOWN;
                held[i] = row < rows ? shares[(i64(outer) * rows + row) * COLUMNS + first_column] : How::template start<R>();
            }
            UNROLL for (int i = 0; i < 8; i++) total = How::of(total, held[i]);
        }
        return total;
    }

  private:
    template <typename How, int DEEP, int WIDE, typename R, int N>
    static Vec<R, N> combined(Vec<R, N> values, int depth, int lane) {
        if constexpr (DEEP > 1) {
            __shared__ R shares[N][DEEP * WIDE];
            __syncthreads();
            UNROLL for (int half = 512; half; half /= 2) {
                if (half >= DEEP) continue;
                if (depth >= half && depth < 2 * half) {
                    UNROLL for (int i = 0; i < N; i++) shares[i][depth * WIDE + lane] = values[i];
                }
                __syncthreads();
                if (depth < half && depth + half < DEEP) {
                    UNROLL for (int i = 0; i < N; i++) values[i] = How::of(values[i], shares[i][(depth + half) * WIDE + lane]);
                }
            }
        }
        return values;
    }
};

// V neighbouring elements, or zeros where a guard of a cat or a pad fails.
template <int V, typename T> inline Packed<T, V> fetch_if(bool wanted, const T* from) {
    Packed<T, V> values = {};
    if (wanted) values = fetch<V>(from);
    return values;
}

// For elements that do not lie side by side.
template <int V, typename Element> inline auto gather(Element element) {
    Vec<decltype(element(0)), V> values;
    UNROLL for (int i = 0; i < V; i++) values[i] = element(i);
    return values;
}

template <typename T, typename R> inline Real<T> rounded(R value) { return widen(narrow<T>(value)); }

// The elements from `position` on, which is a multiple of their count: so they share the high word of their positions.
inline float uniform_from(u64 stream, i64 position, int i) {
    return random_bits(stream, u32(position) + i, u32(position >> 32)) * (1.0f / (1 << 24));
}
