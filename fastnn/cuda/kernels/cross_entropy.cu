// Cross-entropy, accuracy and the gradient of the logits, from one read of each row.
#include "rows.cuh"

// Columns from `classes` to `width` are padding. `slopes` is optional, and may be `logits` itself.
// The launcher defines `transform(x)`, which each logit goes through first, and its `slope(g, x)`.
// `scores` is (3, rows): the loss, whether the row counts, and whether its first largest logit is the target's.
template <typename T, typename Id, typename Shape, bool SMOOTH>
__global__ void __launch_bounds__(Shape::THREADS) score_rows(
    const T* logits, const Id* targets, T* slopes, Real<T>* scores, void* fault, i64 first, i64 rows, int width,
    int classes, i64 ignore_index, double smoothing, int multiprocessors) {
    using R = Real<T>;
    constexpr int V = Shape::V;
    i64 row = Shape::number();
    int extent = row < rows ? width : 0;
    logits += row * width;
    Packed<T, V> held[Shape::ITEMS];
    Shape::each(extent, [&](int item, int column) { held[item] = fetch<V>(logits + column); });
    i64 label = extent ? i64(targets[row]) : ignore_index;
    bool counts = label != ignore_index && in_range(label, classes, first + row, fault);
    int target = counts ? label : -1;
    R target_logit = counts ? transform<R>(widen(logits[target])) : 0;
    auto logit = [&](int item, int i) { return transform<R>(held[item][i]); };

    R largest = -infinity<R>(), logit_sum = 0;
    Shape::each(extent, [&](int item, int column) {
        Vec<R, V> values;
        UNROLL for (int i = 0; i < V; i++) values[i] = logit(item, i);
        if constexpr (SMOOTH) {
            UNROLL for (int i = 0; i < V; i++) logit_sum += column + i < classes ? values[i] : 0;
        }
        if (column + V > classes) {
            UNROLL for (int i = 0; i < V; i++) values[i] = column + i < classes ? values[i] : -infinity<R>();
        }
        UNROLL for (int i = 0; i < V; i++) largest = fmax(largest, values[i]);
        held[item].keep_packed();
    });
    if (Shape::LANES == 1024 && row + multiprocessors < rows) {  // alone on its multiprocessor: fetch its successor's row
        Shape::each(extent, [&](int, int column) { prefetch(logits + i64(multiprocessors) * width + column); });
    }
    R own_largest = largest;
    largest = Shape::template combine<Max>(largest);

    R total = 0, beaten = 0;
    Shape::each(extent, [&](int item, int column) {
        if (column + V <= classes) {
            UNROLL for (int i = 0; i < V; i++) total += exponential<T>(logit(item, i) - largest);
        } else {
            UNROLL for (int i = 0; i < V; i++) total += column + i < classes ? exponential<T>(logit(item, i) - largest) : 0;
        }
        held[item].keep_packed();
    });
    if (own_largest == largest && target_logit == largest) {  // a tie goes to the first column
        Shape::each(extent, [&](int item, int column) {
            UNROLL for (int i = 0; i < V; i++) beaten += column + i < target && logit(item, i) == largest;
            held[item].keep_packed();
        });
    }
    total = Shape::template combine<Sum>(total);
    beaten = Shape::template combine<Sum>(beaten);
    if constexpr (SMOOTH) logit_sum = Shape::template combine<Sum>(logit_sum);

    R confidence = 1 - R(smoothing), even_share = R(smoothing) / classes;
    if (extent && threadIdx.x == 0) {
        R loss = log(total) - confidence * (target_logit - largest);
        if constexpr (SMOOTH) loss -= R(smoothing) * (logit_sum / classes - largest);
        scores[row] = counts ? loss : 0;
        scores[rows + row] = counts;
        scores[2 * rows + row] = counts && target_logit == largest && !beaten;
    }
    if (!slopes) return;
    R share = 1 / total;
    Shape::each(extent, [&](int item, int column) {
        Vec<R, V> result = filled<V>(R(0));
        if (counts) {
            UNROLL for (int i = 0; i < V; i++) {
                result[i] = exponential<T>(logit(item, i) - largest) * share;
                if constexpr (SMOOTH) result[i] -= even_share;
            }
            if (u32(target - column) < V) {
                UNROLL for (int i = 0; i < V; i++) result[i] -= column + i == target ? confidence : 0;
            }
            UNROLL for (int i = 0; i < V; i++) result[i] = slope<R>(result[i], held[item][i]);
            if (column + V > classes) {
                UNROLL for (int i = 0; i < V; i++) result[i] = column + i < classes ? result[i] : 0;
            }
        }
        store(slopes + row * width + column, result);
    });
}
