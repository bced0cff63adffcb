// Gathering rows by id, and the reverse. Rows with the same id are added in a fixed order.
#include "columns.cuh"

template <typename T, typename Id, typename Out, int V>
__global__ void take_rows(
    const T* __restrict__ table, const Id* __restrict__ ids, Out* __restrict__ out, void* fault, i64 count, i64 width,
    i64 table_rows, i64 row_stride) {
    i64 position = thread_number() / (width / V), column = thread_number() % (width / V) * V;
    if (position >= count) return;
    i64 id = ids[position];
    bool valid = in_range(id, table_rows, position, fault);
    store(out + position * width + column, load_or<V>(valid ? table : nullptr, id * row_stride + column, 0));
}

// What `tally_ids` finds, in an array that starts as zeros. Its atomics are on integers, and only the order of each
// id's list depends on timing.
struct Tally {
    int *rows_after_first, *occurrences, *list;  // for each id
    int* next_in_list;                           // for each position
    Tally(int* numbers, i64 table_rows)
        : rows_after_first(numbers), occurrences(numbers + table_rows), list(numbers + 2 * table_rows),
          next_in_list(numbers + 3 * table_rows) {}
};

template <typename Id> __global__ void tally_ids(const Id* ids, int* numbers, int count, i64 table_rows) {
    i64 position = thread_number(), id = position < count ? i64(ids[position]) : -1;
    if (id < 0 || id >= table_rows) return;
    Tally tally(numbers, table_rows);
    atomicMax(tally.rows_after_first + id, int(count - 1 - position));
    atomicAdd(tally.occurrences + id, 1);
    tally.next_in_list[position] = atomicExch(tally.list + id, int(position));
}

constexpr int WARPS = 8, RUNS = 4;  // a warp takes RUNS × 32 × V columns at a time
constexpr int RARE = 16;            // occurrences, up to which following a list beats a search

// A warp's sums of some rows, for the columns from `first`.
template <typename T, int V> struct RowSums {
    int first, width;
    Vec<Real<T>, V> totals[RUNS] = {};

    int column(int run) const { return first + (run * 32 + int(threadIdx.x)) * V; }
    void add(const T* row) {
        Packed<T, V> values[RUNS] = {};
        UNROLL for (int run = 0; run < RUNS; run++) {
            if (column(run) < width) values[run] = fetch<V>(row + column(run));
        }
        UNROLL for (int i = 0; i < RUNS * V; i++) totals[i / V][i % V] += values[i / V][i % V];
    }
    template <typename Out> void put(Out* row, bool add_to_it) const {
        UNROLL for (int run = 0; run < RUNS; run++) {
            if (column(run) >= width) continue;
            Vec<Real<Out>, V> total = load_or<V>(add_to_it ? row : nullptr, column(run), 0);
            UNROLL for (int i = 0; i < V; i++) total[i] += totals[run][i];
            store(row + column(run), total);
        }
    }
};

// A warp for each position: that of an id's first row answers for all its rows. It adds up a rare id's alone. For a
// common id the whole block searches, each warp every WARPS-th run of 32 ids. Common ids come early, so
// neighbouring positions go to different blocks.
template <typename T, typename Id, typename Out, int V>
__global__ void __launch_bounds__(256) add_rows(
    const T* __restrict__ rows, const Id* __restrict__ ids, int* numbers, Out* out, int count, int width,
    i64 table_rows, i64 skipped, bool add) {
    __shared__ bool common[WARPS];
    Tally tally(numbers, table_rows);
    int first = threadIdx.y * gridDim.x + blockIdx.x;
    i64 id = first < count ? i64(ids[first]) : -1;
    bool answers = id != skipped && id >= 0 && id < table_rows && tally.rows_after_first[id] == count - 1 - first;
    int occurrences = answers ? tally.occurrences[id] : 0;
    if (threadIdx.x == 0) common[threadIdx.y] = occurrences > RARE;
    __syncthreads();

    if (answers && occurrences <= RARE) {
        int own = first;  // lane n keeps the nth position in the list
        for (int nth = 0, position = 0; occurrences > 1 && nth < occurrences; nth++) {
            position = nth ? tally.next_in_list[position] : tally.list[id];
            if (threadIdx.x == nth) own = position;
        }
        int rank = 0;
        for (int nth = 0; nth < occurrences; nth++) rank += __shfl_sync(0xffffffffu, own, nth) < own;
        for (int tile = 0; tile < width; tile += RUNS * 32 * V) {
            RowSums<T, V> sums{tile, width};
            for (int nth = 0; nth < occurrences; nth++) {
                int lane = __ffs(__ballot_sync(0xffffffffu, rank == nth && threadIdx.x < occurrences)) - 1;
                sums.add(rows + i64(__shfl_sync(0xffffffffu, own, lane)) * width);
            }
            sums.put(out + id * width, add);
        }
    }

    for (int warp = 0; warp < WARPS; warp++) {
        if (!common[warp]) continue;
        first = warp * gridDim.x + blockIdx.x, id = ids[first];
        for (int tile = 0; tile < width; tile += RUNS * 32 * V) {
            RowSums<T, V> sums{tile, width};
            for (int base = first + threadIdx.y * 32; base < count; base += WARPS * 32) {
                int position = base + threadIdx.x;
                for (u32 found = __ballot_sync(0xffffffffu, position < count && ids[position] == id); found; found &= found - 1) {
                    sums.add(rows + i64(base + __ffs(found) - 1) * width);
                }
            }
            UNROLL for (int run = 0; run < RUNS; run++) sums.totals[run] = down_the_block<Sum>(sums.totals[run]);
            if (threadIdx.y == 0) sums.put(out + id * width, add);
        }
    }
}
