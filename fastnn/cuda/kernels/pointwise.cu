// Any `Formula`, over arrays of any strides. Axes are merged beforehand, so most calls have RANK 1.
// The launcher defines `formula`.
#include "random.cuh"

constexpr int MAX_RANK = 8, MAX_OPERANDS = 10;

struct Operand {
    void* data;
    double real;
    i64 integer;
    i64 strides[MAX_RANK];  // innermost axis first
};

struct Operands {
    i64 count;  // of runs of V elements
    i64 sizes[MAX_RANK];
    Operand at[MAX_OPERANDS];  // the result comes first
};

// The kinds of operand. Each reads V values, from the element `offset` on.
template <int N, typename T> struct Adjacent {
    static constexpr int PLACE = N;
    template <typename real, int V> static Vec<real, V> read(const Operand& operand, i64 offset) {
        Packed<T, V> packed = fetch<V>(static_cast<const T*>(operand.data) + offset);
        Vec<real, V> values;
        UNROLL for (int i = 0; i < V; i++) values[i] = real(packed[i]);
        return values;
    }
};

template <int N, typename T> struct Strided {
    static constexpr int PLACE = N;
    template <typename real, int V> static Vec<real, V> read(const Operand& operand, i64 offset) {
        const T* data = static_cast<const T*>(operand.data) + offset;
        Vec<real, V> values;
        UNROLL for (int i = 0; i < V; i++) values[i] = real(widen(data[i * operand.strides[0]]));
        return values;
    }
};

template <int N> struct Number {
    static constexpr int PLACE = N;
    template <typename real, int V> static Vec<real, V> read(const Operand& operand, i64) {
        return filled<V>(same_type<real, i64> ? real(operand.integer) : real(operand.real));
    }
};

// `data` is the key, `real` the call site, and `integer` the first position.
template <int N> struct Noise {
    static constexpr int PLACE = N;
    template <typename real, int V> static Vec<real, V> read(const Operand& operand, i64 offset) {
        u64 stream = stream_of(static_cast<const i64*>(operand.data), i64(operand.real));
        Vec<real, V> values;
        UNROLL for (int i = 0; i < V; i++) values[i] = uniform(stream, operand.integer + offset + i * operand.strides[0]);
        return values;
    }
};

template <typename real, int V, typename... Values> inline Vec<real, V> evaluate(const Values&... values) {
    Vec<real, V> result;
    UNROLL for (int i = 0; i < V; i++) result[i] = formula<real>(values[i]...);
    return result;
}

// Index is 32 bits wide where the count allows, since 64-bit division is slow.
template <typename real, typename Out, int V, int RANK, typename Index, typename... Kinds>
__global__ void map_elements(Operands operands) {
    if (thread_number() >= operands.count) return;
    Index rest = thread_number();
    i64 position[RANK];
    UNROLL for (int axis = 0; axis < RANK - 1; axis++) {
        position[axis] = rest % Index(operands.sizes[axis]);
        rest /= Index(operands.sizes[axis]);
    }
    position[RANK - 1] = rest;
    position[0] *= V;
    auto offset = [&](int place) {
        i64 sum = 0;
        UNROLL for (int axis = 0; axis < RANK; axis++) sum += position[axis] * operands.at[place].strides[axis];
        return sum;
    };
    store(static_cast<Out*>(operands.at[0].data) + offset(0),
          evaluate<real, V>(Kinds::template read<real, V>(operands.at[Kinds::PLACE], offset(Kinds::PLACE))...));
}
