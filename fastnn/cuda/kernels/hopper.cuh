// Hopper's asynchronous machinery: TMA, barriers in shared memory, and WGMMA.
// Shared memory is named by 32-bit addresses throughout. Needs sm_90a.
#pragma once
#include "common.cuh"

// Made by the driver. Ours describe arrays of 16-bit values, moved in boxes 64 values wide with the 128-byte swizzle.
struct alignas(64) TensorMap { u64 opaque[16]; };

// Where a box starts in a four-dimensional array.
struct Corner { int image, y, x, column = 0; };

// The address of 8 values in a box.
inline u32 swizzled(u32 box, int row, int run) { return box + row * 128 + (run ^ row % 8) * 16; }

// A swizzled operand: groups of 8 rows lie `group_bytes` apart, and boxes side by side `box_bytes` apart.
inline u64 operand_at(u32 address, int box_bytes = 16, int group_bytes = 1024) {
    return (address & 0x3ffff) >> 4 | u64(box_bytes >> 4) << 16 | u64(group_bytes >> 4) << 32 | 1ull << 62;
}

// A sum in 32 bits is one instruction, and the tensor cores wait for those between two WGMMAs.
inline u64 advanced(u64 operand, int bytes) { return operand >> 32 << 32 | u32(u32(operand) + (bytes >> 4)); }

#ifdef __CUDA_ARCH__  // the tests' emulator has its own
template <typename V> inline V& shared_at(u32 address) { return *static_cast<V*>(__cvta_shared_to_generic(address)); }

// The first 1,024-byte boundary of the block's dynamic shared memory: the swizzle repeats from there.
inline u32 aligned_shared() {
    extern __shared__ u8 bytes[];
    return (u32(__cvta_generic_to_shared(bytes)) + 1023) & ~1023u;
}

struct Barrier {
    u32 address;

    void init(int arrivals) const { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)); }
    void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
    // On the same barrier of one of the cluster's blocks.
    template <int CLUSTER> void arrive_in(int block) const {
        if constexpr (CLUSTER == 1) return arrive();
        asm volatile("{ .reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far]; }"
                     ::"r"(address), "r"(block) : "memory");
    }
    void arrive_expecting(int bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }
    // Until the round with this parity is complete.
    void wait(int parity) const {
        u32 done;
        do {
            asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                         : "=r"(done) : "r"(address), "r"(parity) : "memory");
        } while (!done);
    }
};

// Lets TMA see this thread's writes to shared memory.
inline void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

inline void sync_named(int name, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }
inline void arrive_named(int name, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory"); }

// A whole warpgroup goes down, or up, to COUNT registers a thread.
template <int COUNT> inline void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> inline void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Past the array's edge, loads give zeros and stores are dropped.
inline void load_box(u32 to, const TensorMap& map, int row, int column, Barrier arrival) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(arrival.address) : "memory");
}

// The same, to this place in each block of the cluster, and with an arrival at each.
template <int CLUSTER> inline void multicast_box(u32 to, const TensorMap& map, int row, int column, Barrier arrival) {
    if constexpr (CLUSTER == 1) return load_box(to, map, row, column, arrival);
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(arrival.address), "h"(u16((1 << CLUSTER) - 1)) : "memory");
}

template <int CLUSTER> inline void sync_cluster() {
    if constexpr (CLUSTER == 1) return __syncthreads();
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

inline void load_box(u32 to, const TensorMap& map, Corner at, Barrier arrival) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
                 ::"r"(to), "l"(&map), "r"(at.column), "r"(at.x), "r"(at.y), "r"(at.image), "r"(arrival.address) : "memory");
}

// TMA's im2col mode: a row of the box for each patch from the one that starts `at`, holding its tap `down`, `across` away.
inline void load_taps(u32 to, const TensorMap& map, Corner at, u16 down, u16 across, Barrier arrival) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};"
                 ::"r"(to), "l"(&map), "r"(at.column), "r"(at.x), "r"(at.y), "r"(at.image), "r"(arrival.address),
                   "h"(across), "h"(down) : "memory");
}

inline void store_box(const TensorMap& map, Corner at, u32 from) {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
                 ::"l"(&map), "r"(at.column), "r"(at.x), "r"(at.y), "r"(at.image), "r"(from) : "memory");
    asm volatile("cp.async.bulk.commit_group;");
}

inline void load_bytes(u32 to, const void* from, int bytes, Barrier arrival) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(arrival.address) : "memory");
}

inline void wait_until_stores_have_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// A warp's four 8 × 8 quarters. Lanes 0 to 7 say where the first one's rows are, and so on.
template <bool TRANSPOSED> inline void store_quarters_at(u32 row, Vec<u32, 4> quarters) {
#define STORE(FORM)                                                                         \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 [%0], {%1, %2, %3, %4};" \
                 ::"r"(row), "r"(quarters[0]), "r"(quarters[1]), "r"(quarters[2]), "r"(quarters[3]) : "memory")
    if constexpr (TRANSPOSED) STORE(".trans");
    else STORE("");
#undef STORE
}

inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> inline void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler does not know that a WGMMA writes its registers later. This keeps their uses in place.
template <int COUNT> inline void pin(Vec<float, COUNT>& sums) {
    UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define THIRTY_TWO(i) SIXTEEN(i), SIXTEEN(i + 16)
#define FROM_0 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
               "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FROM_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
                "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FROM_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
                "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define FROM_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
                "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
// ADD is the operand that says whether to add to the sums. What follows ARGUMENTS is the asm's lists of operands.
#define WGMMA(SHAPE, ADD, ARGUMENTS, ...)                                                                       \
    if constexpr (same_type<T, bf16>) {                                                                           \
        asm volatile("{ .reg .pred p; setp.ne.b32 p, " ADD ", 0; wgmma.mma_async.sync.aligned." SHAPE             \
                     ".f32.bf16.bf16 " ARGUMENTS "; }" __VA_ARGS__);                                              \
    } else {                                                                                                      \
        asm volatile("{ .reg .pred p; setp.ne.b32 p, " ADD ", 0; wgmma.mma_async.sync.aligned." SHAPE             \
                     ".f32.f16.f16 " ARGUMENTS "; }" __VA_ARGS__);                                                \
    }

// sums (64 × N) = a (64 × 16) × b (16 × N), plus sums if `add`. An operand is stored as rows of 16 values that are
// summed over or, if it is BY_ROWS, as 16 rows.
// A thread's sums[4j + i] is at row 16 × warp + lane / 4 + 8 × (i / 2), column 8j + 2 × (lane % 4) + i % 2.
template <typename T, bool A_BY_ROWS, bool B_BY_ROWS, int COUNT>
inline void multiply(Vec<float, COUNT>& sums, u64 a, u64 b, bool add) {
#define INPUTS "l"(a), "l"(b), "r"(int(add)), "n"(int(A_BY_ROWS)), "n"(int(B_BY_ROWS))
    static_assert(COUNT == 8 || COUNT == 32 || COUNT == 64 || COUNT == 96 || COUNT == 128);
    if constexpr (COUNT == 8) {
        WGMMA("m64n16k16", "%10", "{%0,%1,%2,%3,%4,%5,%6,%7}, %8, %9, p, 1, 1, %11, %12", : FOUR(0), FOUR(4) : INPUTS)
    } else if constexpr (COUNT == 32) {
        WGMMA("m64n64k16", "%34", "{" FROM_0 "}, %32, %33, p, 1, 1, %35, %36", : THIRTY_TWO(0) : INPUTS)
    } else if constexpr (COUNT == 64) {
        WGMMA("m64n128k16", "%66", "{" FROM_0 FROM_32 "}, %64, %65, p, 1, 1, %67, %68",
                : THIRTY_TWO(0), THIRTY_TWO(32) : INPUTS)
    } else if constexpr (COUNT == 96) {
        WGMMA("m64n192k16", "%98", "{" FROM_0 FROM_32 FROM_64 "}, %96, %97, p, 1, 1, %99, %100",
                : THIRTY_TWO(0), THIRTY_TWO(32), THIRTY_TWO(64) : INPUTS)
    } else {
        WGMMA("m64n256k16", "%130", "{" FROM_0 FROM_32 FROM_64 FROM_96 "}, %128, %129, p, 1, 1, %131, %132",
                : THIRTY_TWO(0), THIRTY_TWO(32), THIRTY_TWO(64), THIRTY_TWO(96) : INPUTS)
    }
#undef INPUTS
}

// The same with a in registers.
// a[i] is the pair at row 16 × warp + lane / 4 + 8 × (i % 2), column 8 × (i / 2) + 2 × (lane % 4).
// A loop must not both keep one such `a` from turn to turn and compute another: NVRTC before 13.1 gives the two the
// same registers, and the results are wrong from the second turn on.
template <typename T, bool B_BY_ROWS>
inline void multiply(Vec<float, 32>& sums, const Vec<u32, 4>& a, u64 b, bool add) {
#define INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)), "n"(int(B_BY_ROWS))
    WGMMA("m64n64k16", "%37", "{" FROM_0 "}, {%32, %33, %34, %35}, %36, p, 1, 1, %38", : THIRTY_TWO(0) : INPUTS)
#undef INPUTS
}

#undef WGMMA
#undef FROM_96
#undef FROM_64
#undef FROM_32
#undef FROM_0
#undef THIRTY_TWO
#undef SIXTEEN
#undef FOUR
#endif
