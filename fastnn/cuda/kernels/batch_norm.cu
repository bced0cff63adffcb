// Batch normalisation of (rows, channels), fused with a residual sum, ReLU or ReLU6, and max-pooling.
//
// Each direction takes two passes: sums down the columns, then a pointwise one. The sums walk backwards and
// the pointwise pass forwards, so each starts on what the kernel before it left in the L2 cache.
// A TWIN is a residual that has yet to be normalised, by coefficients of its own.
// Backward never reads the result: it recomputes the ReLU from x or, after a residual sum, reads one bit.
#include "columns.cuh"
#include "pool.cuh"

constexpr int CAP = 6;  // of ReLU6

// This thread's columns of the (4, channels) coefficients.
template <typename R, int V> struct Coefficients {
    Vec<R, V> mean, inverse, scale, bias;
    Coefficients(const R* first, int channels)
        : mean(load<V>(first)), inverse(load<V>(first + channels)), scale(load<V>(first + 2 * channels)),
          bias(load<V>(first + 3 * channels)) {}
    R normalize(R x, int i) const { return fma(x - mean[i], scale[i], bias[i]); }
};

// Sums of x - x[0] and of its square: a shift by any sample keeps the variance's digits under a large mean.
template <typename T, int V>
__global__ void __launch_bounds__(256) channel_moments(const T* __restrict__ x, Real<T>* sums, i64 rows, int channels) {
    using R = Real<T>;
    i64 column = first_column<V>();
    bool in_bounds = column < channels;
    Vec<R, V> shift = load<V>(x + (in_bounds ? column : 0)), first = filled<V>(R(0)), second = first;
    grad_rows<8, true>(
        in_bounds ? rows : 0, [&](i64 row) { return fetch<V>(x + row * channels + column); },
        [&](i64, Packed<T, V> values) {
            UNROLL for (int i = 0; i < V; i++) {
                R shifted = values[i] - shift[i];
                first[i] += shifted, second[i] += shifted * shifted;
            }
        });
    sums += i64(blockIdx.y) * 2 * channels + column;
    store_block_sums(sums, first, in_bounds);
    store_block_sums(sums + channels, second, in_bounds);
}

// From `parts` rows of moments or, with none, from the running statistics.
template <typename T>
__global__ void __launch_bounds__(1024, 1) channel_coefficients(
    const T* x, const Real<T>* __restrict__ sums, const Real<T>* weight, const Real<T>* bias, Real<T>* running_mean,
    Real<T>* running_var, Real<T>* coefficients, int parts, i64 rows, int channels, double momentum, double eps) {
    using R = Real<T>;
    i64 channel = first_column<1>();
    bool writes = channel < channels && threadIdx.y == 0;
    // Read first, so that these loads overlap with those of the sums.
    auto own = [&](const R* array, R absent) { return writes && array ? array[channel] : absent; };
    R gain = own(weight, 1), offset = own(bias, 0), mean = own(running_mean, 0), variance = own(running_var, 1);
    R shift = writes && parts ? widen(x[channel]) : 0;
    Vec<R, 2> moments = {};
    grad_rows<8>(
        channel < channels ? parts : 0,
        [&](i64 part) { return Vec<R, 2>{sums[2 * part * channels + channel], sums[(2 * part + 1) * channels + channel]}; },
        [&](i64, Vec<R, 2> part) { moments[0] += part[0], moments[1] += part[1]; });
    moments = down_the_block<Sum>(moments);
    if (!writes) return;
    if (parts) {
        R shifted_mean = moments[0] / rows, batch_mean = shift + shifted_mean;
        R batch_variance = maximum(moments[1] / rows - shifted_mean * shifted_mean, R(0));
        if (running_mean) {
            running_mean[channel] = mean + R(momentum) * (batch_mean - mean);
            running_var[channel] = variance + R(momentum) * (batch_variance * (R(rows) / (rows - 1)) - variance);
        }
        mean = batch_mean, variance = batch_variance;
    }
    R inverse = 1 / sqrt(variance + R(eps));
    coefficients[channel] = mean;
    coefficients[channels + channel] = inverse;
    coefficients[2 * channels + channel] = inverse * gain;
    coefficients[3 * channels + channel] = offset;
}

// With both RESIDUAL and RELU, `active` gets a byte for every V results, with a bit for each positive one.
template <typename T, int V, bool RESIDUAL, bool TWIN, bool RELU, bool CAPPED>
__global__ void __launch_bounds__(256) normalize_channels(
    const T* __restrict__ x, const T* __restrict__ residual, const Real<T>* coefficients, const Real<T>* twin_coefficients,
    T* __restrict__ out, u8* __restrict__ active, i64 rows, int channels) {
    using R = Real<T>;
    struct Inputs { Packed<T, V> x, residual; };
    i64 column = first_column<V>();
    if (column >= channels) return;
    Coefficients<R, V> own(coefficients + column, channels), twin((TWIN ? twin_coefficients : coefficients) + column, channels);
    grad_rows<4>(
        rows,
        [&](i64 row) {
            Inputs in{fetch<V>(x + row * channels + column)};
            if constexpr (RESIDUAL) in.residual = fetch<V>(residual + row * channels + column);
            return in;
        },
        [&](i64 row, Inputs in) {
            Vec<R, V> result;
            u32 bits = 0;
            UNROLL for (int i = 0; i < V; i++) {
                R value = own.normalize(in.x[i], i);
                if constexpr (RESIDUAL) value += TWIN ? twin.normalize(in.residual[i], i) : in.residual[i];
                bits |= u32(value > 0) << i;
                result[i] = RELU && value < 0 ? 0 : CAPPED && value > CAP ? CAP : value;
            }
            store(out + row * channels + column, result);
            if constexpr (RESIDUAL && RELU) active[u64(row * channels + column) / V] = bits;
        });
}

// The full-size result is never stored. Each winner's x is, so that the backward sums read a pooled array.
// A window that the ReLU shuts has no winner.
template <typename T, int V, bool RELU, typename Sliding, typename Winner>
__global__ void __launch_bounds__(256) normalize_and_pool(
    const T* __restrict__ x, const Real<T>* coefficients, T* __restrict__ out, Winner* __restrict__ winners,
    T* __restrict__ winning_x, Sizes sizes, i64 pixels, int channels) {
    using R = Real<T>;
    i64 column = first_column<V>();
    if (column >= channels) return;
    Coefficients<R, V> own(coefficients + column, channels);
    auto normalize = [&](R value, int i) { return own.normalize(value, i); };
    for_each_row(pixels, [&](i64 pixel) {
        Best<R, V> best = window_maximum<Sliding, V>(x + column, channels, pixel, sizes, normalize);
        UNROLL for (int i = 0; i < V; i++) {
            if (RELU && best.value[i] <= 0) best.value[i] = 0, best.tap[i] = Sliding::TAPS;
        }
        store(out + pixel * channels + column, best.value);
        store(winners + pixel * channels + column, best.tap);
        store(winning_x + pixel * channels + column, best.input);
    });
}

enum Gate { OPEN, RECOMPUTED, RECOMPUTED_CAPPED, STORED };  // how backward knows where the ReLU let values through

template <Gate GATE, typename R> inline bool passes(R normalized) {
    return GATE == OPEN || (normalized > 0 && (GATE != RECOMPUTED_CAPPED || normalized < CAP));
}

// Sums for the weight's and the bias's gradients. With KEEP it also stores the gated sum of the gradient's
// terms, which is the residual's gradient. A TWIN's two sums follow the first two.
template <typename T, int V, Gate GATE, int TERMS, bool KEEP, bool TWIN>
__global__ void __launch_bounds__(256, 3 - TWIN) channel_gradient_sums(
    const T* __restrict__ x, const T* __restrict__ g, const T* __restrict__ g_other, const u8* __restrict__ active,
    const Real<T>* coefficients, const T* __restrict__ twin_x, const Real<T>* twin_coefficients, T* __restrict__ gated,
    Real<T>* sums, i64 rows, int channels) {
    using R = Real<T>;
    struct Inputs { Packed<T, V> x, g, g_other, twin_x; u32 bits; };
    i64 column = first_column<V>();
    bool in_bounds = column < channels;
    Coefficients<R, V> own(coefficients + (in_bounds ? column : 0), channels);
    Coefficients<R, V> twin((TWIN ? twin_coefficients : coefficients) + (in_bounds ? column : 0), channels);
    Vec<R, V> grad_weight = {}, grad_bias = {}, grad_twin_weight = {};
    grad_rows<KEEP ? 2 : 4, true>(
        in_bounds ? rows : 0,
        [&](i64 row) {
            i64 at = row * channels + column;
            Inputs in{fetch<V>(x + at), fetch<V>(g + at)};
            if constexpr (TERMS == 2) in.g_other = fetch<V>(g_other + at);
            if constexpr (TWIN) in.twin_x = fetch<V>(twin_x + at);
            if constexpr (GATE == STORED) in.bits = active[u64(at) / V];
            return in;
        },
        [&](i64 row, Inputs in) {
            Vec<R, V> gradient;
            UNROLL for (int i = 0; i < V; i++) {
                bool open = GATE == STORED ? in.bits >> i & 1 : passes<GATE>(own.normalize(in.x[i], i));
                gradient[i] = !open ? 0 : TERMS == 2 ? in.g[i] + in.g_other[i] : in.g[i];
                grad_weight[i] += gradient[i] * (in.x[i] - own.mean[i]);
                grad_bias[i] += gradient[i];
                if constexpr (TWIN) grad_twin_weight[i] += gradient[i] * (in.twin_x[i] - twin.mean[i]);
            }
            if constexpr (KEEP) store(gated + row * channels + column, gradient);
        });
    UNROLL for (int i = 0; i < V; i++) grad_weight[i] *= own.inverse[i], grad_twin_weight[i] *= twin.inverse[i];
    sums += i64(blockIdx.y) * (TWIN ? 4 : 2) * channels + column;
    store_block_sums(sums, grad_weight, in_bounds);
    store_block_sums(sums + channels, grad_bias, in_bounds);
    if constexpr (TWIN) {
        store_block_sums(sums + 2 * channels, grad_twin_weight, in_bounds);
        store_block_sums(sums + 3 * channels, grad_bias, in_bounds);
    }
}

// x's gradient is g × scale + (x - mean) × slope + offset. `share` is 1 / rows, or 0 for fixed statistics.
template <typename R, int V> struct InputGradient : Coefficients<R, V> {
    Vec<R, V> slope, offset;
    InputGradient(const R* coefficients, const R* sums, int channels, R share)
        : Coefficients<R, V>(coefficients, channels), slope(load<V>(sums)), offset(load<V>(sums + channels)) {
        UNROLL for (int i = 0; i < V; i++) {
            slope[i] *= -share * this->scale[i] * this->inverse[i];
            offset[i] *= -share * this->scale[i];
        }
    }
    R of(R g, R x, int i) const { return g * this->scale[i] + ((x - this->mean[i]) * slope[i] + offset[i]); }
};

template <typename T, int V, Gate GATE>
__global__ void __launch_bounds__(256) channel_input_gradient(
    const T* __restrict__ x, const T* __restrict__ g, const Real<T>* coefficients, const Real<T>* sums,
    T* __restrict__ out, i64 rows, int channels, double share) {
    using R = Real<T>;
    struct Inputs { Packed<T, V> x, g; };
    i64 column = first_column<V>();
    if (column >= channels) return;
    InputGradient<R, V> own(coefficients + column, sums + column, channels, share);
    grad_rows<4>(
        rows, [&](i64 row) { return Inputs{fetch<V>(x + row * channels + column), fetch<V>(g + row * channels + column)}; },
        [&](i64 row, Inputs in) {
            Vec<R, V> result;
            UNROLL for (int i = 0; i < V; i++) {
                bool open = passes<GATE>(own.normalize(in.x[i], i));
                result[i] = own.of(open ? in.g[i] : 0, in.x[i], i);
            }
            store(out + row * channels + column, result);
        });
}

template <typename T, int V, typename Sliding, typename Winner>
__global__ void __launch_bounds__(256, 2) pooled_input_gradient(
    const T* __restrict__ x, const T* __restrict__ g, const Winner* __restrict__ winners, const Real<T>* coefficients,
    const Real<T>* sums, T* __restrict__ out, Sizes sizes, i64 cells, int channels, double share) {
    using R = Real<T>;
    i64 column = first_column<V>();
    if (column >= channels) return;
    InputGradient<R, V> own(coefficients + column, sums + column, channels, share);
    using Cell = Unpooled<Sliding, R, V>;
    for_each_row(cells, [&](i64 number) {
        Cell cell(number, sizes);
        Packed<T, V> inputs[Cell::COUNT];
        UNROLL for (int at = 0; at < Cell::COUNT; at++) {
            inputs[at] = fetch<V>(x + i64(maximum(cell.pixels[at], 0)) * channels + column);
        }
        cell.gather(g + column, winners + column, channels, sizes);
        UNROLL for (int at = 0; at < Cell::COUNT; at++) {
            Vec<R, V>& result = cell.gradients[at];
            UNROLL for (int i = 0; i < V; i++) result[i] = own.of(result[i], inputs[at][i], i);
            if (cell.pixels[at] >= 0) store(out + i64(cell.pixels[at]) * channels + column, result);
        }
    });
}
