// A stable merge sort of each row. A thread has one key, works out its rank, and moves it there, so no thread waits
// for another, and many short rows fill the GPU as well as one long row does.
#include "search.cuh"

// NaN is the largest.
template <bool DESCENDING, typename T> inline bool precedes(T first, T second) {
    Real<T> low = widen(DESCENDING ? second : first), high = widen(DESCENDING ? first : second);
    return low < high || (high != high && low == low);
}

// Sorts each `run` keys of a row, by counting those that go before this one.
template <typename T, bool DESCENDING>
__global__ void sort_runs(
    const T* __restrict__ keys, T* __restrict__ sorted, i64* __restrict__ order, i64 count, i64 length, i64 run) {
    i64 self = thread_number();
    if (self >= count) return;
    i64 column = self % length, start = self - column % run, end = minimum(start + run, self - column + length);
    T key = keys[self];
    i64 place = start;
    for (i64 other = start; other < end; other++) {
        place += other < self ? !precedes<DESCENDING>(key, keys[other]) : precedes<DESCENDING>(keys[other], key);
    }
    sorted[place] = key, order[place] = column;
}

// Merges sorted runs in pairs. A key's rank is its place in its own run plus its rank in the other.
template <typename T, bool DESCENDING>
__global__ void merge_runs(
    const T* __restrict__ keys, const i64* __restrict__ columns, T* __restrict__ sorted, i64* __restrict__ order,
    i64 count, i64 length, i64 run) {
    i64 self = thread_number();
    if (self >= count) return;
    i64 column = self % length, row_end = self - column + length, start = self - column % (2 * run);
    i64 middle = minimum(start + run, row_end), end = minimum(middle + run, row_end);
    T key = keys[self];
    i64 rank = self < middle
                   ? partition_point(middle, end, [&](i64 other) { return precedes<DESCENDING>(keys[other], key); })
                   : partition_point(start, middle, [&](i64 other) { return !precedes<DESCENDING>(key, keys[other]); });
    i64 place = self + rank - middle;
    sorted[place] = key, order[place] = columns[self];
}
