// Interpolation along the middle axis of (outer, INPUTS, INNER). The tables are (RESULTS, TAPS), and -1 is no tap.
#include "common.cuh"

template <typename T, int V, int INPUTS, int RESULTS, int INNER, int TAPS>
__global__ void sum_taps(const T* __restrict__ x, const int* sources, const Real<T>* weights, T* __restrict__ out, i64 threads) {
    if (thread_number() >= threads) return;
    u32 number = thread_number(), line = number / (INNER / V), first = line % RESULTS * TAPS;
    x += i64(line / RESULTS) * INPUTS * INNER + number % (INNER / V) * V;
    Vec<Real<T>, V> total = filled<V>(Real<T>(0));
    _Pragma("unroll 8") for (int tap = 0; tap < TAPS; tap++) {
        int source = sources[first + tap];
        Packed<T, V> values = fetch<V>(x + i64(source < 0 ? 0 : source) * INNER);  // with no branch, the loads overlap
        UNROLL for (int i = 0; i < V; i++) total[i] += source < 0 ? 0 : weights[first + tap] * values[i];
    }
    store(out + i64(number) * V, total);
}
