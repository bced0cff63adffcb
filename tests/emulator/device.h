// What NVRTC gives a kernel for free, for a host compiler. Each CUDA thread is a coroutine: see threads.cpp.
#pragma once

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

struct Dim3 { unsigned x, y, z; };
extern "C" {
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;
void run_grid(void (*thread)(void**), void** parameters, const unsigned* extents);
void __syncthreads();
void wait_for_change(const int* word);
void let_others_run();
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

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
    unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= unsigned(bytes >> 8 * (choices >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

// For the instruction in quantize.cuh: to nearest even, and no further than the largest finite value.
template <int EXPONENT_BITS> unsigned narrow_fp8(float value) {
    constexpr int FRACTION_BITS = 7 - EXPONENT_BITS, LEAST = 2 - (1 << EXPONENT_BITS - 1);
    if (value != value) return 0x7f;
    float size = fmin(fabs(value), EXPONENT_BITS == 4 ? 448.0f : 57344.0f);
    int exponent = max(int(__float_as_uint(size) >> 23) - 127, LEAST);
    int steps = rint(__builtin_ldexpf(size, FRACTION_BITS - exponent));
    return __float_as_uint(value) >> 31 << 7 | (exponent - LEAST << FRACTION_BITS) + steps;
}
template <int EXPONENT_BITS> unsigned short narrow_fp8_pair(float low, float high) {
    return narrow_fp8<EXPONENT_BITS>(low) | narrow_fp8<EXPONENT_BITS>(high) << 8;
}

inline int atomicAdd(int* at, int value) { return (*at += value) - value; }
inline int atomicExch(int* at, int value) {
    int old = *at;
    return *at = value, old;
}
inline void atomicMax(int* at, int value) { *at = max(*at, value); }

inline unsigned lane_in_warp() { return (threadIdx.y * blockDim.x + threadIdx.x) % 32; }

template <typename T> T __shfl_sync(unsigned, T value, int lane) {
    return same_bits<T>(share_with_warp(same_bits<unsigned long long>(value))[lane]);
}

template <typename T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
    return __shfl_sync(mask, value, lane_in_warp() ^ distance);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
    const unsigned long long* votes = share_with_warp(vote);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; lane++) bits |= unsigned(votes[lane]) << lane;
    return bits;
}

inline void __syncwarp() { share_with_warp(0); }

// Stand-ins for the instructions in tiles.cuh. Lanes share pointers to their registers.
inline float quick_exp2(float x) { return exp2(x); }
inline void finish_copies() {}
inline void start_copy_of(void* to, const void* from, int count) {
    if ((same_bits<unsigned long>(to) | same_bits<unsigned long>(from)) % 16) __builtin_trap();
    __builtin_memset(to, 0, 16), __builtin_memcpy(to, from, count);
}

// And for those in recurrent.cu.
template <typename Words> Words poll(const Words* from) { return let_others_run(), *from; }
inline void post(void* to, unsigned word) { *(unsigned*)to = word; }
inline void __trap() { __builtin_trap(); }

inline void* dynamic_shared() {
    __align__(16) static char bytes[227 << 10];
    return bytes;
}

template <bool TRANSPOSED> void load_quarters(unsigned* to, const void* row) {
    auto rows = (const unsigned short* const*)share_with_warp(same_bits<unsigned long long>(row));
    int outer = lane_in_warp() / 4, inner = lane_in_warp() % 4 * 2;
    for (int quarter = 0; quarter < 4; quarter++, rows += 8) {
        to[quarter] = TRANSPOSED ? rows[inner][outer] | rows[inner + 1][outer] << 16
                                 : rows[outer][inner] | rows[outer][inner + 1] << 16;
    }
    __syncwarp();
}

template <typename T> void multiply_16x8(float* sums, const unsigned* a, unsigned b0, unsigned b1) {
    unsigned words[6] = {a[0], a[1], a[2], a[3], b0, b1};
    float own[12];
    for (int i = 0; i < 12; i++) own[i] = widen(((const T*)words)[i]);
    auto lanes = (const float* const*)share_with_warp(same_bits<unsigned long long>(+own));
    for (int i = 0; i < 4; i++) {
        int row = lane_in_warp() / 4, column = lane_in_warp() % 4 * 2 + i % 2;
        for (int k = 0; k < 16; k++) {
            sums[i] += lanes[4 * row + k % 8 / 2][k / 8 * 4 + i / 2 * 2 + k % 2] *
                       lanes[4 * column + k % 8 / 2][8 + k / 8 * 2 + k % 2];
        }
    }
    __syncwarp();
}

template <typename V> V copied(const void* unaligned) {
    V value;
    __builtin_memcpy(&value, unaligned, sizeof(V));
    return value;
}

template <int... I> struct Indices {};

template <typename... Parameters, int... I> void call(void (*kernel)(Parameters...), void** values, Indices<I...>) {
    kernel(copied<Parameters>(values[I])...);
}

template <typename... Parameters> void call(void (*kernel)(Parameters...), void** values) {
    call(kernel, values, Indices<__integer_pack(int(sizeof...(Parameters)))...>{});
}
