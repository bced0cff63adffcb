// Random numbers as a pure function of (seed, step, call site, position). `core/random.py` has the same.
#pragma once
#include "common.cuh"

// SplitMix64's finaliser.
inline u64 mix(u64 word) {
    word += 0x9E3779B97F4A7C15ull;
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9ull;
    word = (word ^ (word >> 27)) * 0x94D049BB133111EBull;
    return word ^ (word >> 31);
}

inline u64 stream_of(const i64* key, i64 site) { return mix(mix(mix(key[0]) + key[1]) + site); }

// A keyed 32-bit hash is cheap enough to hide behind the memory traffic of any kernel.
inline u32 random_word(u64 stream, u32 position_low, u32 position_high) {
    u32 bits = position_low * 0x9E3779B1u + u32(stream), high = u32(stream >> 32) + position_high;
    bits = (bits ^ (bits >> 16)) * 0x21F0AAADu;
    return (bits ^ (bits >> 15) ^ (high ^ (high >> 15))) * 0x735A2D97u;
}

// Its best 24 bits.
inline u32 random_bits(u64 stream, u32 position_low, u32 position_high) {
    return random_word(stream, position_low, position_high) >> 8;
}

inline float uniform(u64 stream, i64 position) {
    return random_bits(stream, u32(position), u32(position >> 32)) * (1.0f / (1 << 24));
}

// Dropout inside another kernel.
struct Mask {
    const i64* key;
    i64 site, first;
    double scale;
    u32 threshold;  // p, in 24 bits

    // V divides `first + position`, so the V elements share the high word of their positions.
    template <typename R, int V> void apply(Vec<R, V>& values, u64 stream, i64 position) const {
        position += first;
        UNROLL for (int i = 0; i < V; i++) {
            bool kept = random_bits(stream, u32(position) + i, u32(position >> 32)) >= threshold;
            values[i] = kept ? values[i] * R(scale) : 0;
        }
    }
};
