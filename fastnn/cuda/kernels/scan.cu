// Cumulative sums along the middle axis of (outer, length, inner): sum each chunk, scan those sums, then scan each
// chunk from where the chunks before it end. No block waits for another, so the order of the sums is fixed.
#include "common.cuh"

// This thread's chunk. Threads are laid out as (outer, chunks, inner).
template <int SIZE> struct Chunk {
    i64 number, start, end;  // along the axis; then of its elements in memory, `inner` apart

    Chunk(i64 length, i64 inner) {
        i64 chunks = (length + SIZE - 1) / SIZE, line = thread_number() / inner;
        number = line % chunks;
        start = (line / chunks * length + number * SIZE) * inner + thread_number() % inner;
        end = start + minimum(i64(SIZE), length - number * SIZE) * inner;
    }
};

template <typename T, int SIZE>
__global__ void sum_chunks(const T* __restrict__ x, Real<T>* __restrict__ totals, i64 threads, i64 length, i64 inner) {
    if (thread_number() >= threads) return;
    Chunk<SIZE> chunk(length, inner);
    Real<T> total = 0;
    for (i64 at = chunk.start; at < chunk.end; at += inner) total += widen(x[at]);
    totals[thread_number()] = total;
}

// `running_totals` is the scan of the chunks' sums, or null where one chunk spans the axis.
template <typename T, typename Out, int SIZE>
__global__ void scan_chunks(
    const T* __restrict__ x, const Real<T>* __restrict__ running_totals, Out* __restrict__ out, i64 threads, i64 length,
    i64 inner) {
    if (thread_number() >= threads) return;
    Chunk<SIZE> chunk(length, inner);
    Real<T> total = chunk.number ? running_totals[thread_number() - inner] : 0;
    for (i64 at = chunk.start; at < chunk.end; at += inner) out[at] = narrow<Out>(total += widen(x[at]));
}
