// Functions for the C side of a `Formula`, beyond CUDA's own. `ops/special.py` has their NumPy forms.
#pragma once
#include "common.cuh"

// The hardware's exponential and division are good to a few float32 roundings, and several times cheaper.
inline float sigmoid(float x) { return __fdividef(1.0f, 1.0f + quick_exp2(-LOG2_E * x)); }
inline double sigmoid(double x) { return 1 / (1 + exp(-x)); }

template <typename R> inline R power(R x, R y) {
    if constexpr (same_type<R, i64>) {
        R result = y < 0 && x != 1 && x != -1 ? 0 : 1;
        for (y = y < 0 ? -y : y; y; y >>= 1, x *= x) result *= y & 1 ? x : 1;
        return result;
    } else {
        return y == 2 ? x * x : y == 1 ? x : pow(x, y);
    }
}

template <typename R> inline R silu_slope(R x) {
    R gate = sigmoid(x);
    return gate * (1 + x * (1 - gate));
}

template <typename R> inline R normal_cdf(R x) { return R(0.5) * erfc(x * R(-0.7071067811865476)); }

template <typename R> inline R gelu_slope(R x) {
    return normal_cdf(x) + x * exp(R(-0.5) * x * x) * R(0.3989422804014327);
}

// (1 + tanh(u)) / 2 is sigmoid(2u), and 2u is x (LINEAR + CUBIC x²).
constexpr double GELU_LINEAR = 1.5957691216057308, GELU_CUBIC = 0.044715 * GELU_LINEAR;

template <typename R> inline R gelu_gate(R x) { return sigmoid(x * (R(GELU_LINEAR) + R(GELU_CUBIC) * x * x)); }

template <typename R> inline R gelu_tanh(R x) { return x * gelu_gate(x); }

template <typename R> inline R gelu_tanh_slope(R x) {
    R gate = gelu_gate(x);
    return gate + gate * (1 - gate) * x * (R(GELU_LINEAR) + R(3 * GELU_CUBIC) * x * x);
}

// The launcher defines both macros for a kernel that applies a `Formula`.
#ifdef EXPRESSION
template <typename real> inline real formula(ARGUMENTS) { return EXPRESSION; }
#endif
