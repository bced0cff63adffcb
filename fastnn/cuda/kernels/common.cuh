// Element types, and loads and stores of 16 bytes at a time.
//
// Every function is a device function (NVRTC's -default-device). No CUDA header is included: they would
// take longer to parse than a kernel takes to compile.
#pragma once

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

struct bf16 { u16 bits; };
struct f16 { u16 bits; };

#define UNROLL _Pragma("unroll")

// The type in which arithmetic on a T is done.
template <typename T> struct RealOf { using Type = i64; };
template <> struct RealOf<bf16> { using Type = float; };
template <> struct RealOf<f16> { using Type = float; };
template <> struct RealOf<float> { using Type = float; };
template <> struct RealOf<double> { using Type = double; };
template <typename T> using Real = typename RealOf<T>::Type;

template <typename A, typename B> constexpr bool same_type = false;
template <typename A> constexpr bool same_type<A, A> = true;
template <typename T> constexpr bool is_half = same_type<T, bf16> || same_type<T, f16>;

template <typename R> inline R infinity() {
    if constexpr (same_type<R, i64>) return 0x7fffffffffffffffLL;
    else return __uint_as_float(0x7f800000u);
}

// These two pass a NaN on, as PyTorch's do.
template <typename R> inline R maximum(R a, R b) { return a > b || a != a ? a : b; }
template <typename R> inline R minimum(R a, R b) { return a < b || a != a ? a : b; }

struct Sum {
    template <typename R> static R start() { return 0; }
    template <typename R> static R of(R a, R b) { return a + b; }
};
struct Max {
    template <typename R> static R start() { return -infinity<R>(); }
    template <typename R> static R of(R a, R b) { return maximum(a, b); }
};
struct Min {
    template <typename R> static R start() { return infinity<R>(); }
    template <typename R> static R of(R a, R b) { return minimum(a, b); }
};

constexpr float LOG2_E = 1.4426950408889634f;

#ifdef __CUDA_ARCH__  // the tests' emulator has its own
// One instruction: it flushes subnormal results to zero, where __expf spends three more to keep them.
inline float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
inline float f16_to_float(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
inline u16 float_to_f16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

// Two floats, rounded to nearest even, in one word.
template <typename Half> inline u32 narrow_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 word;
    if constexpr (same_type<Half, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    auto narrow = [](float value) -> u32 {
        if constexpr (same_type<Half, f16>) return float_to_f16(value);
        u32 bits = __float_as_uint(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return narrow(low) | narrow(high) << 16;
#endif
}

template <typename T> inline Real<T> widen(T value) {
    if constexpr (same_type<T, bf16>) return __uint_as_float(u32(value.bits) << 16);
    else if constexpr (same_type<T, f16>) return f16_to_float(value.bits);
    else return value;
}

template <typename T, typename R> inline T narrow(R value) {
    if constexpr (is_half<T>) return T{u16(narrow_pair<T>(float(value), 0))};
    else return T(value);
}

// V values in registers. Index them by compile-time constants only, or they move to local memory.
template <typename R, int V> struct Vec {
    R at[V];
    R& operator[](int i) { return at[i]; }
    const R& operator[](int i) const { return at[i]; }
};

template <int V, typename R> inline Vec<R, V> filled(R value) {
    Vec<R, V> result;
    UNROLL for (int i = 0; i < V; i++) result[i] = value;
    return result;
}

// V neighbouring elements as they lie in memory.
template <typename T, int V, bool PAIRED = is_half<T> && V % 2 == 0>
struct alignas(sizeof(T) * V < 16 ? sizeof(T) * V : 16) Packed {
    T elements[V];
    Real<T> operator[](int i) const { return widen(elements[i]); }
    template <typename R> void set(const Vec<R, V>& values) {
        UNROLL for (int i = 0; i < V; i++) elements[i] = narrow<T>(values[i]);
    }
    void keep_packed() {}
};

// 16-bit floats stay two to a register until they are used.
template <typename T, int V> struct alignas(2 * V) Packed<T, V, true> {
    u32 words[V / 2];
    float operator[](int i) const {
        u32 word = words[i / 2];
        if constexpr (same_type<T, bf16>) return __uint_as_float(i % 2 ? word & 0xffff0000u : word << 16);
        else return f16_to_float(i % 2 ? word >> 16 : word);
    }
    template <typename R> void set(const Vec<R, V>& values) {
        UNROLL for (int i = 0; i < V / 2; i++) words[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
    }
    // Between two passes: stops the compiler from holding the widened values, which take twice the registers.
    void keep_packed() {
        UNROLL for (int i = 0; i < V / 2; i++) asm volatile("" : "+r"(words[i]));
    }
};

template <int V, typename T> inline Packed<T, V> fetch(const T* from) {
    return *reinterpret_cast<const Packed<T, V>*>(from);
}

template <typename T, int V, bool PAIRED> inline Vec<Real<T>, V> widen(const Packed<T, V, PAIRED>& packed) {
    Vec<Real<T>, V> values;
    UNROLL for (int i = 0; i < V; i++) values[i] = packed[i];
    return values;
}

template <int V, typename T> inline Vec<Real<T>, V> load(const T* from) { return widen(fetch<V>(from)); }

// For an optional array, such as a bias.
template <int V, typename T> inline Vec<Real<T>, V> load_or(const T* array, i64 index, Real<T> absent) {
    return array ? load<V>(array + index) : filled<V>(absent);
}

template <typename T, typename R, int V> inline Packed<T, V> store(T* to, const Vec<R, V>& values) {
    Packed<T, V> packed;
    packed.set(values);
    *reinterpret_cast<Packed<T, V>*>(to) = packed;
    return packed;
}

// Starts a line on its way into the L2 cache, so that memory stays busy while a kernel computes.
inline void prefetch(const void* address) {
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

inline i64 thread_number() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

// An id or label out of range. It lies in host memory, where the next read of any tensor finds it.
struct alignas(16) Fault {
    i64 value;
    int position, limit;
};

inline bool in_range(i64 value, i64 limit, i64 position, void* fault) {
    if (value >= 0 && value < limit) return true;
    *static_cast<Fault*>(fault) = Fault{value, int(position), int(limit)};
    return false;
}
