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

// For each id, in a zeroed (2, table_rows): how many rows follow its first, and how often it comes.
// Integer atomics give the same result in any order.
template <typename Id> __global__ void tally_ids(const Id* ids, int* tally, int count, i64 table_rows) {
    i64 position = thread_number(), id = position < count ? i64(ids[position]) : -1;
    if (id < 0 || id >= table_rows) return;
    atomicMax(tally + id, int(count - 1 - position));
    atomicAdd(tally + table_rows + id, 1);
}

// A block for each position. That of an id's first row adds up all its rows, and the others have nothing to do.
// Each warp searches every blockDim.y-th run of 32 ids, so that a common id is not one long chain of loads.
template <typename T, typename Id, typename Out, int V>
__global__ void __launch_bounds__(256) add_rows(
    const T* __restrict__ rows, const Id* __restrict__ ids, const int* __restrict__ tally, Out* out, int count,
    int width, i64 table_rows, i64 skipped) {
    using R = Real<T>;
    int first = blockIdx.x;
    i64 id = ids[first];
    if (id == skipped || id < 0 || id >= table_rows || tally[id] != count - 1 - first) return;
    bool repeated = tally[table_rows + id] > 1;
    auto add_to_table = [&](int column, Vec<R, V> values) {
        Vec<Real<Out>, V> total = load<V>(out + id * width + column);
        UNROLL for (int i = 0; i < V; i++) total[i] += values[i];
        store(out + id * width + column, total);
    };
    if (!repeated) {
        for (int column = (threadIdx.y * 32 + threadIdx.x) * V; column < width; column += blockDim.y * 32 * V) {
            add_to_table(column, load<V>(rows + i64(first) * width + column));
        }
        return;
    }
    constexpr int RUNS = 4;  // of 32 × V columns, for each search through the ids
    for (int tile = 0; tile < width; tile += RUNS * 32 * V) {
        Vec<R, V> totals[RUNS] = {};
        auto column = [&](int run) { return tile + (run * 32 + int(threadIdx.x)) * V; };
        for (int base = first + threadIdx.y * 32; base < count; base += blockDim.y * 32) {
            int position = base + threadIdx.x;
            for (u32 found = __ballot_sync(0xffffffffu, position < count && ids[position] == id); found; found &= found - 1) {
                const T* row = rows + i64(base + __ffs(found) - 1) * width;
                UNROLL for (int run = 0; run < RUNS; run++) {
                    Vec<R, V> values = load_or<V>(column(run) < width ? row : nullptr, column(run), 0);
                    UNROLL for (int i = 0; i < V; i++) totals[run][i] += values[i];
                }
            }
        }
        UNROLL for (int run = 0; run < RUNS; run++) {
            Vec<R, V> total = down_the_block<Sum>(totals[run]);
            if (threadIdx.y == 0 && column(run) < width) add_to_table(column(run), total);
        }
    }
}
