// The primitives of `core/expression.py` that C lacks, under the same names.
#pragma once
#include "common.cuh"

// The hardware's exponential and division are good to a few float32 roundings, and several times cheaper.
inline float sigmoid(float x) { return __fdividef(1.0f, 1.0f + quick_exp2(-LOG2_E * x)); }
inline double sigmoid(double x) { return 1 / (1 + exp(-x)); }

inline float normal_pdf(float x) { return 0.3989422804014327f * quick_exp2(-0.5f * LOG2_E * x * x); }
inline double normal_pdf(double x) { return 0.3989422804014327 * exp(-0.5 * x * x); }

// Abramowitz and Stegun 26.2.17: within 1e-7, at a third of erfc's cost. GELU's slope shares the exponential.
inline float normal_cdf(float x) {
    float t = __fdividef(1.0f, 1.0f + 0.2316419f * fabsf(x));
    float series = 0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
    float tail = normal_pdf(x) * t * series;
    return x < 0 ? tail : 1 - tail;
}
inline double normal_cdf(double x) { return 0.5 * erfc(x * -0.7071067811865476); }

template <typename R> inline R absolute(R x) {
    if constexpr (same_type<R, i64>) return x < 0 ? -x : x;
    else return fabs(x);
}

template <typename R> inline R power(R x, R y) {
    if constexpr (same_type<R, i64>) {
        R result = y < 0 && x != 1 && x != -1 ? 0 : 1;
        for (y = y < 0 ? -y : y; y; y >>= 1, x *= x) result *= y & 1 ? x : 1;
        return result;
    } else {
        return y == 2 ? x * x : y == 1 ? x : pow(x, y);
    }
}

// C rounds a quotient towards zero; Python and PyTorch round it down. A zero divisor must not trap.
template <typename R> inline R truncated_remainder(R x, R y) {
    if constexpr (same_type<R, i64>) return y ? x % y : 0;
    else return fmod(double(x), double(y));
}

template <typename R> inline bool borrows(R left, R y) { return left != 0 && (left < 0) != (y < 0); }

template <typename R> inline R floor_remainder(R x, R y) {
    R left = truncated_remainder(x, y);
    return borrows(left, y) ? left + y : left;
}

template <typename R> inline R floor_divide(R x, R y) {
    R left = truncated_remainder(x, y);
    if constexpr (same_type<R, i64>) return y ? (x - left) / y - borrows(left, y) : 0;
    else return y ? R(rint(double((x - left) / y)) - borrows(left, y)) : x / y;
}

// For results that are stored in 16 bits, which cannot tell these from the exact ones.
namespace quick {
inline float exp(float x) { return quick_exp2(LOG2_E * x); }
inline float divide(float x, float y) { return __fdividef(x, y); }
inline float tanh(float x) {
#if __CUDA_ARCH__ >= 750
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));  // good to 11 bits
    return x;
#else
    return ::tanh(x);
#endif
}
}  // namespace quick
