// Layer and RMS normalisation, fused with the bias, dropout and residual sum before it.
#include "random.cuh"
#include "rows.cuh"

// With BRANCH, the row is x + dropout(branch + branch_bias), and is also stored as `total`.
// `statistics` gets each row's mean and 1 / deviation.
template <typename T, typename Shape, bool CENTERED, bool BRANCH, bool DROPOUT>
__global__ void __launch_bounds__(Shape::THREADS) normalize_rows(
    const T* __restrict__ x, const T* __restrict__ branch, const Real<T>* __restrict__ branch_bias,
    const Real<T>* __restrict__ weight, const Real<T>* __restrict__ bias, T* __restrict__ total, T* __restrict__ out,
    Real<T>* __restrict__ statistics, Mask mask, i64 rows, int width, double eps) {
    using R = Real<T>;
    constexpr int V = Shape::V;
    i64 row = Shape::number(), start = row * width;
    int extent = row < rows ? width : 0;
    Packed<T, V> held[Shape::ITEMS], added[Shape::ITEMS];
    Shape::each(extent, [&](int item, int column) {
        held[item] = fetch<V>(x + start + column);
        if constexpr (BRANCH) added[item] = fetch<V>(branch + start + column);
    });
    if constexpr (BRANCH) {
        u64 stream = DROPOUT ? stream_of(mask.key, mask.site) : 0;
        Shape::each(extent, [&](int item, int column) {
            Vec<R, V> values = load_or<V>(branch_bias, column, 0);
            UNROLL for (int i = 0; i < V; i++) values[i] += added[item][i];
            if constexpr (DROPOUT) mask.apply(values, stream, start + column);
            UNROLL for (int i = 0; i < V; i++) values[i] += held[item][i];
            held[item] = store(total + start + column, values);  // as rounded, since backward reads that
        });
    }
    R mean = 0, squares = 0;
    if constexpr (CENTERED) {
        Shape::each(extent, [&](int item, int) { UNROLL for (int i = 0; i < V; i++) mean += held[item][i]; });
        mean = Shape::template combine<Sum>(mean) / width;
    }
    Shape::each(extent, [&](int item, int) {
        UNROLL for (int i = 0; i < V; i++) squares += (held[item][i] - mean) * (held[item][i] - mean);
    });
    R inverse = 1 / sqrt(Shape::template combine<Sum>(squares) / width + R(eps));
    Shape::each(extent, [&](int item, int column) {
        Vec<R, V> scale = load_or<V>(weight, column, 1), result = load_or<V>(bias, column, 0);
        UNROLL for (int i = 0; i < V; i++) result[i] += (held[item][i] - mean) * inverse * scale[i];
        store(out + start + column, result);
    });
    if (extent && threadIdx.x == 0) store(statistics + 2 * row, Vec<R, 2>{mean, inverse});
}

// A block's running sums down its columns, if WANTED.
template <typename R, typename Shape, bool WANTED> struct ColumnSums {
    static constexpr int V = Shape::V;
    Vec<R, V> sums[WANTED ? Shape::ITEMS : 1] = {};

    void add(int item, int i, R value) {
        if constexpr (WANTED) sums[item][i] += value;
    }

    void write(R* parts, int width) {
        if constexpr (WANTED) {
            constexpr int SPAN = Shape::LANES * V;
            parts += i64(blockIdx.x) * width;
            Shape::each(Shape::ITEMS * SPAN, [&](int item, int column) {
                if constexpr (Shape::PER_BLOCK == 1) {
                    if (column < width) store(parts + column, sums[item]);
                } else {
                    __shared__ __align__(16) R tile[Shape::PER_BLOCK][SPAN];
                    __syncthreads();
                    store(&tile[threadIdx.y][threadIdx.x * V], sums[item]);
                    __syncthreads();
                    for (int at = threadIdx.y * Shape::LANES + threadIdx.x; at < SPAN; at += Shape::THREADS) {
                        R total = 0;
                        UNROLL for (int row = 0; row < Shape::PER_BLOCK; row++) total += tile[row][at];
                        if (item * SPAN + at < width) parts[item * SPAN + at] = total;
                    }
                }
            });
        }
    }
};

// One pass gives the gradients of x and of the branch, and each block's share of three parameters' gradients.
// With TOTAL, `g_total` is the gradient that reached the sum by the residual path.
template <typename T, typename Shape, bool CENTERED, bool TOTAL, bool DROPOUT, bool WEIGHT, bool BIAS, bool BRANCH_BIAS>
__global__ void __launch_bounds__(Shape::THREADS) normalize_rows_backward(
    const T* __restrict__ g, const T* __restrict__ g_total, const T* __restrict__ x, const Real<T>* __restrict__ weight,
    const Real<T>* __restrict__ statistics, T* __restrict__ grad_x, T* __restrict__ grad_branch, Real<T>* weight_parts,
    Real<T>* bias_parts, Real<T>* branch_bias_parts, Mask mask, i64 rows, int width) {
    using R = Real<T>;
    constexpr int V = Shape::V;
    ColumnSums<R, Shape, WEIGHT> grad_weight;
    ColumnSums<R, Shape, BIAS> grad_bias;
    ColumnSums<R, Shape, BRANCH_BIAS> grad_branch_bias;
    u64 stream = DROPOUT ? stream_of(mask.key, mask.site) : 0;
    i64 stride = i64(gridDim.x) * Shape::PER_BLOCK;
    for (i64 row = Shape::number(); row - threadIdx.y < rows; row += stride) {
        i64 start = row * width;
        int extent = row < rows ? width : 0;
        Packed<T, V> gradient[Shape::ITEMS], input[Shape::ITEMS], bypass[Shape::ITEMS];
        Shape::each(extent, [&](int item, int column) {
            gradient[item] = fetch<V>(g + start + column);
            input[item] = fetch<V>(x + start + column);
            if constexpr (TOTAL) bypass[item] = fetch<V>(g_total + start + column);
        });
        Vec<R, 2> own = load<2>(statistics + (extent ? 2 * row : 0));
        R mean = own[0], inverse = own[1], along = 0, offset = 0;
        Shape::each(extent, [&](int item, int column) {
            Vec<R, V> scale = load_or<V>(weight, column, 1);
            UNROLL for (int i = 0; i < V; i++) {
                R normal = (input[item][i] - mean) * inverse, value = gradient[item][i];
                along += value * scale[i] * normal, offset += value * scale[i];
                grad_weight.add(item, i, value * normal);
                grad_bias.add(item, i, value);
            }
            gradient[item].keep_packed(), input[item].keep_packed();
        });
        along = Shape::template combine<Sum>(along) / width * inverse;
        offset = CENTERED ? Shape::template combine<Sum>(offset) / width : 0;
        Shape::each(extent, [&](int item, int column) {
            Vec<R, V> result = load_or<V>(weight, column, 1);
            UNROLL for (int i = 0; i < V; i++) {
                result[i] = (gradient[item][i] * result[i] - offset - (input[item][i] - mean) * along) * inverse;
                if constexpr (TOTAL) result[i] += bypass[item][i];
            }
            store(grad_x + start + column, result);
            if constexpr (DROPOUT) {
                mask.apply(result, stream, start + column);
                store(grad_branch + start + column, result);
            }
            UNROLL for (int i = 0; i < V; i++) grad_branch_bias.add(item, i, result[i]);
        });
    }
    grad_weight.write(weight_parts, width);
    grad_bias.write(bias_parts, width);
    grad_branch_bias.write(branch_bias_parts, width);
}
