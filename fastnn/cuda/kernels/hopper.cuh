// Hopper's asynchronous machinery: the tensor copy engine, barriers in shared memory, and warpgroup products.
// Shared memory is named by 32-bit addresses throughout. Needs sm_90a.
#pragma once
#include "common.cuh"

// Made by the driver. Ours describe row-major matrices, moved in boxes 64 values wide with the 128-byte swizzle.
struct alignas(64) TensorMap { u64 opaque[16]; };

struct Barrier {
    u32 address;

    void init(int arrivals) const { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)); }
    void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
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

// Lets the copy engine see this thread's writes to shared memory.
inline void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

inline void sync_named(int name, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }
inline void arrive_named(int name, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory"); }

// Past the matrix's edge, loads give zeros and stores are dropped.
inline void load_box(u32 to, const TensorMap& map, int row, int column, Barrier arrival) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(arrival.address) : "memory");
}

inline void store_box(const TensorMap& map, int row, int column, u32 from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 ::"l"(&map), "r"(column), "r"(row), "r"(from) : "memory");
    asm volatile("cp.async.bulk.commit_group;");
}

inline void wait_until_stores_have_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
inline void wait_until_stores_are_done() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// A swizzled operand: groups of 8 rows lie 1,024 bytes apart, and boxes side by side `box_bytes` apart.
inline u64 operand_at(u32 address, int box_bytes = 16) {
    return (address & 0x3ffff) >> 4 | u64(box_bytes >> 4) << 16 | u64(1024 >> 4) << 32 | 1ull << 62;
}

inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> inline void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// The compiler does not know that a product writes its registers later. This keeps their uses in place.
inline void pin(Vec<float, 64>& sums) {
    UNROLL for (int i = 0; i < 64; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

// sums (64 × 128) = a (64 × 16) × b, plus sums if `add`. b is stored as 128 × 16, or if B_BY_ROWS as 16 × 128.
// A thread's sums[4j + i] is at row 16 × warp + lane / 4 + 8 × (i / 2), column 8j + 2 × (lane % 4) + i % 2.
template <typename T, bool B_BY_ROWS> inline void multiply_64x128(Vec<float, 64>& sums, u64 a, u64 b, bool add) {
#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define MULTIPLY(TYPE)                                                                                    \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %66, 0;"                                                 \
                 "wgmma.mma_async.sync.aligned.m64n128k16.f32." TYPE "." TYPE " {"                        \
                 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23," \
                 "%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,"   \
                 "%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"            \
                 "}, %64, %65, p, 1, 1, 0, %67; }"                                                        \
                 : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48)                                      \
                 : "l"(a), "l"(b), "r"(int(add)), "n"(int(B_BY_ROWS)))
    if constexpr (same_type<T, bf16>) MULTIPLY("bf16");
    else MULTIPLY("f16");
#undef MULTIPLY
#undef SIXTEEN
#undef FOUR
}
