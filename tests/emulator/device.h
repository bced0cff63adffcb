// What NVRTC gives a kernel for free, for a host compiler. Each CUDA thread is a coroutine: see threads.cpp.
#pragma once

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct Dim3 { unsigned x, y, z; };
extern "C" {
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;
void run_grid(void (*thread)(void**), void** parameters, const unsigned* extents);
void __syncthreads();
// Waits for the warp, and returns the word that each of its lanes gave.
const unsigned long long* share_with_warp(unsigned long long word);
}

#define UNARY(name) \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); } \
    inline float name##f(float x) { return __builtin_##name##f(x); }
#define BINARY(name) \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    inline double name(double x, double y) { return __builtin_##name(x, y); } \
    inline float name##f(float x, float y) { return __builtin_##name##f(x, y); }
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log1p) UNARY(sqrt) UNARY(tanh) UNARY(erf) UNARY(erfc)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(round) UNARY(trunc) UNARY(lgamma)
BINARY(pow) BINARY(fmax) BINARY(fmin) BINARY(fmod) BINARY(copysign) BINARY(atan2)
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
template <typename R> R rsqrt(R x) { return 1 / sqrt(x); }
template <typename R> bool isnan(R x) { return x != x; }
template <typename R> bool isfinite(R x) { return __builtin_isfinite(x); }
template <typename R> R min(R x, R y) { return x < y ? x : y; }
template <typename R> R max(R x, R y) { return x > y ? x : y; }
inline float __expf(float x) { return exp(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline long long clock64() { static long long now; return now += 1 << 20; }

template <typename To, typename From> To same_bits(From value) {
    To result{};
    __builtin_memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return result;
}
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline float f16_to_float(unsigned short bits) { return same_bits<_Float16>(bits); }
inline unsigned short float_to_f16(float value) { return same_bits<unsigned short>(_Float16(value)); }

inline int atomicAdd(int* at, int value) { return (*at += value) - value; }
inline void atomicMax(int* at, int value) { *at = max(*at, value); }

inline unsigned lane_in_warp() { return (threadIdx.y * blockDim.x + threadIdx.x) % 32; }

template <typename T> T __shfl_xor_sync(unsigned, T value, int distance) {
    return same_bits<T>(share_with_warp(same_bits<unsigned long long>(value))[lane_in_warp() ^ distance]);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
    const unsigned long long* votes = share_with_warp(vote);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; lane++) bits |= unsigned(votes[lane]) << lane;
    return bits;
}

template <int... I> struct Indices {};

template <typename... Parameters, int... I> void call(void (*kernel)(Parameters...), void** values, Indices<I...>) {
    kernel(*static_cast<Parameters*>(values[I])...);
}

template <typename... Parameters> void call(void (*kernel)(Parameters...), void** values) {
    call(kernel, values, Indices<__integer_pack(int(sizeof...(Parameters)))...>{});
}
