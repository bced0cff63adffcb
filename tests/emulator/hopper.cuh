// Stand-ins for the instructions in fastnn's hopper.cuh.
// Copies happen at once and WGMMAs as late as they may, so a stage that is refilled too soon shows in the results.
#pragma once
#include_next "hopper.cuh"

inline void require(bool condition) {
    if (!condition) __builtin_trap();
}

template <typename V> V& shared_at(u32 address) { return *reinterpret_cast<V*>(static_cast<u8*>(dynamic_shared()) + address); }
inline u32 aligned_shared() { return 0; }
inline u16& swizzled_value(u32 address) { return shared_at<u16>(address ^ (address >> 7 & 7) << 4); }

struct Barrier {
    u32 address;
    struct State { int rounds, awaited_bytes : 20, arrivals : 6, awaited : 6; };

    void init(int arrivals) const { shared_at<State>(address) = {0, 0, arrivals, arrivals}; }
    void arrive() const { arrive_expecting(0); }
    template <int CLUSTER> void arrive_in(int) const { arrive(); }
    void arrive_expecting(int bytes) const { require(shared_at<State>(address).awaited-- > 0), receive(-bytes); }
    void receive(int bytes) const {
        State& state = shared_at<State>(address);
        if (!(state.awaited_bytes -= bytes) && !state.awaited) state.rounds++, state.awaited = state.arrivals;
    }
    void wait(int parity) const {
        const int& rounds = shared_at<State>(address).rounds;
        while (rounds % 2 == parity) wait_for_change(&rounds);
    }
};

inline struct { int rounds, arrived; } named[16];

inline void arrive_named(int name, int threads) {
    if (++named[name].arrived == threads) named[name].rounds++, named[name].arrived = 0;
}

inline void sync_named(int name, int threads) {
    arrive_named(name, threads);
    if (named[name].arrived) wait_for_change(&named[name].rounds);
}

template <int COUNT> void give_up_registers() {}
template <int COUNT> void take_registers() {}
inline void publish_shared() {}
inline void wait_until_stores_have_read() {}

// Calls visit(value in shared memory, its place in the array or null), and returns the box's bytes.
template <typename Visit> int for_box(u32 start, const TensorMap& map, Corner at, Visit visit) {
    struct Described { i64 pointer, shape[4], strides[3], box[4], rank; };  // as `EmulatedRuntime.tensor_map` packs it
    Described array = same_bits<Described>(map);
    require(start % 1024 == 0 && array.box[0] == 1 && array.box[3] == 64);
    u32 address = start;
    for (i64 y = at.y; y < at.y + array.box[1]; y++) {
        for (i64 x = at.x; x < at.x + array.box[2]; x++) {
            bool inside = u64(at.image) < array.shape[0] && u64(y) < array.shape[1] && u64(x) < array.shape[2];
            u16* row = (u16*)(array.pointer + at.image * array.strides[0] + y * array.strides[1] + x * array.strides[2]);
            for (int i = at.column; i < at.column + 64; i++, address += 2) {
                visit(swizzled_value(address), inside && i < array.shape[3] ? row + i : nullptr);
            }
        }
    }
    return address - start;
}

inline void load_box(u32 to, const TensorMap& map, Corner at, Barrier arrival) {
    arrival.receive(for_box(to, map, at, [](u16& near, u16* far) { near = far ? *far : 0; }));
}

inline void store_box(const TensorMap& map, Corner at, u32 from) {
    for_box(from, map, at, [](u16& near, u16* far) { far && (*far = near); });
}

inline void load_box(u32 to, const TensorMap& map, int row, int column, Barrier arrival) {
    load_box(to, map, {0, 0, row, column}, arrival);
}

inline void load_taps(u32 to, const TensorMap& map, Corner at, u16 down, u16 across, Barrier arrival) {
    // As `EmulatedRuntime.im2col_map` packs it.
    struct Described { i64 pointer, shape[4], strides[3], lower[2], upper[2], steps[2], pixels; };
    Described array = same_bits<Described>(map);
    for (int pixel = 0; pixel < array.pixels; pixel++) {
        i64 y = at.y + down, x = at.x + across;
        bool inside = u64(at.image) < array.shape[0] && u64(y) < array.shape[1] && u64(x) < array.shape[2];
        u16* row = (u16*)(array.pointer + at.image * array.strides[0] + y * array.strides[1] + x * array.strides[2]);
        for (int i = at.column; i < at.column + 64; i++, to += 2) swizzled_value(to) = inside && i < array.shape[3] ? row[i] : 0;
        if ((at.x += array.steps[1]) < array.shape[2] + array.upper[1]) continue;
        at.x = array.lower[1];
        if ((at.y += array.steps[0]) >= array.shape[1] + array.upper[0]) at.y = array.lower[0], at.image++;
    }
    arrival.receive(array.pixels * 128);
}

inline void load_bytes(u32 to, const void* from, int bytes, Barrier arrival) {
    require((to | bytes | same_bits<u64>(from)) % 16 == 0);
    __builtin_memcpy(&shared_at<u8>(to), from, bytes), arrival.receive(bytes);
}

template <bool TRANSPOSED> void store_quarters_at(u32 row, Vec<u32, 4> quarters) {
    const u64* rows = share_with_warp(row);
    for (int i = 0; i < 8; i++) {
        int outer = lane_in_warp() / 4, inner = lane_in_warp() % 4 * 2 + i % 2;
        u32 address = rows[i / 2 * 8 + (TRANSPOSED ? inner : outer)] + 2 * (TRANSPOSED ? outer : inner);
        shared_at<u16>(address) = quarters[i / 2] >> i % 2 * 16;
    }
    __syncwarp();
}

// An operand's value at `outer` along its rows or columns, and `inner` along the 16 that are summed over.
template <typename T> float operand_value(u64 operand, bool by_rows, int outer, int inner) {
    auto field = [&](int shift) { return u32(operand >> shift & 0x3fff) << 4; };
    int row = by_rows ? inner : outer, column = by_rows ? outer : inner;
    return widen(T{swizzled_value(field(0) + column / 64 * field(16) + row / 8 * field(32) + row % 8 * 128 + column % 64 * 2)});
}

struct Wgmma {
    float (*value)(u64, bool, int, int);
    float* sums;
    int count;
    float a[2][16];  // this thread's two rows
    u64 b;
    bool b_by_rows, add;
    int group;
};

struct Queue {
    Wgmma wgmmas[64];
    int length, groups;
};

inline Queue& own_queue() {
    static Queue queues[1024];
    return queues[threadIdx.x];
}

inline Wgmma& queued(Wgmma wgmma) {
    wgmma.group = own_queue().groups;
    return own_queue().wgmmas[own_queue().length++] = wgmma;
}

inline void wgmma_fence() {}
inline void wgmma_commit() { own_queue().groups++; }
template <int COUNT> void pin(Vec<float, COUNT>&) {}

template <int PENDING> void wgmma_wait() {
    Queue& queue = own_queue();
    int kept = 0;
    for (int nth = 0; nth < queue.length; nth++) {
        const Wgmma& wgmma = queue.wgmmas[nth];
        if (wgmma.group >= queue.groups - PENDING) {
            queue.wgmmas[kept++] = wgmma;
            continue;
        }
        for (int i = 0; i < wgmma.count; i++) {
            float total = wgmma.add ? wgmma.sums[i] : 0;
            for (int k = 0; k < 16; k++) {
                int column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
                total += wgmma.a[i / 2 % 2][k] * wgmma.value(wgmma.b, wgmma.b_by_rows, column, k);
            }
            wgmma.sums[i] = total;
        }
    }
    queue.length = kept;
    __syncwarp();
}

template <typename T, bool B_BY_ROWS, int COUNT> void multiply(Vec<float, COUNT>& sums, Vec<u32, 4> a, u64 b, bool add) {
    Wgmma& wgmma = queued({operand_value<T>, sums.at, COUNT, {}, b, B_BY_ROWS, add});
    auto lanes = (const T* const*)share_with_warp(same_bits<u64>(+a.at));
    for (int i = 0; i < 32; i++) {
        int half = i / 16, k = i % 16;
        wgmma.a[half][k] = widen(lanes[lane_in_warp() / 4 * 4 + k % 8 / 2][k / 8 * 4 + half * 2 + k % 2]);
    }
    __syncwarp();
}

template <typename T, bool A_BY_ROWS, bool B_BY_ROWS, int COUNT> void multiply(Vec<float, COUNT>& sums, u64 a, u64 b, bool add) {
    Wgmma& wgmma = queued({operand_value<T>, sums.at, COUNT, {}, b, B_BY_ROWS, add});
    int row = threadIdx.x % 128 / 32 * 16 + lane_in_warp() / 4;
    for (int i = 0; i < 32; i++) wgmma.a[i / 16][i % 16] = operand_value<T>(a, A_BY_ROWS, row + i / 16 * 8, i % 16);
}

// Blocks run one at a time, so a cluster is one block.
template <int CLUSTER> void multicast_box(u32 to, const TensorMap& map, int row, int column, Barrier arrival) {
    static_assert(CLUSTER == 1);
    load_box(to, map, row, column, arrival);
}

template <int CLUSTER> void sync_cluster() { __syncthreads(); }
