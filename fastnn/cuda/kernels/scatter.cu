// Scatter with a reduction, and no atomics: once the ids are sorted, each element of the result reads its own values.
#include "rows.cuh"
#include "search.cuh"

// Team::LANES threads share an element. `order` holds the row of `rows` for each of `sorted_ids`.
template <typename T, typename Id, typename How, typename Team>
__global__ void combine_rows(
    const T* __restrict__ table, const T* __restrict__ rows, const Id* __restrict__ sorted_ids,
    const i64* __restrict__ order, T* __restrict__ out, i64 count, i64 table_rows, i64 width) {
    i64 element = Team::number(), id = element / width, column = element % width;
    i64 start = partition_point(0, count, [&](i64 at) { return sorted_ids[at] < id; });
    Real<T> total = How::template start<Real<T>>();
    for (i64 at = start + threadIdx.x; at < count && sorted_ids[at] == id; at += Team::LANES) {
        total = How::of(total, widen(rows[order[at] * width + column]));
    }
    total = Team::template combine<How>(total);
    if (id < table_rows && threadIdx.x == 0) out[element] = narrow<T>(How::of(widen(table[element]), total));
}
