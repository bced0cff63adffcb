// The main loop of our GEMMs, on Hopper. `gemm.cu` has the kernels around it.
//
// Blocks are persistent. Their first warpgroups are consumers, which take turns: one multiplies a tile with WGMMA while
// the others run the epilogues of the tiles before. The rest fill a ring of stages: either one thread orders TMA's
// loads, or FEEDERS warpgroups compute a, a step each.
#pragma once
#include "gemm_jobs.cuh"

enum Named { TURN = 1, GROUP = 4 };  // barrier names, one of each for each consumer

template <typename T_, typename Job_, int CONSUMERS_, int FEEDERS_, int STAGES> struct MainLoop {
    using T = T_;
    using Job = Job_;
    using Sums = Vec<Vec<float, 32 * Job::BOXES>, 2>;  // of 64 rows each
    static constexpr int CONSUMERS = CONSUMERS_, FEEDERS = FEEDERS_, CLUSTER = Job::CLUSTER, STEPS = Job::STEPS;
    static constexpr int PRODUCERS = FEEDERS ? FEEDERS : 1, THREADS = 128 * (CONSUMERS + PRODUCERS);
    static constexpr int B_BYTES = Job::BOXES * BOX_BYTES, STAGE_BYTES = PAIR_BYTES + B_BYTES;

    // A step's place in the ring, and whether that is on an odd round.
    struct Slot {
        u32 stage, parity;

        Slot(u32 count) : stage(count % STAGES), parity(count / STAGES % 2) {}
        void advance() {
            if (++stage == STAGES) stage = 0, parity ^= 1;
        }
    };

    u32 barriers = aligned_shared(), start = barriers + 1024;
    int group = __shfl_sync(0xffffffffu, threadIdx.x / 128, 0), self = threadIdx.x % 128;

    MainLoop() {
        if (threadIdx.x == 0) {
            for (int at = 0; at < STAGES; at++) filled(at).init(FEEDERS ? 5 : 1), emptied(at).init(4 * CLUSTER);
            publish_shared();
        }
        sync_cluster<CLUSTER>();
    }

    u32 stage(u32 number) const { return start + number * STAGE_BYTES; }
    u32 own_tile() const { return stage(STAGES) + group * Job::BOXES * PAIR_BYTES; }
    Barrier filled(u32 number) const { return {barriers + 8 * number}; }
    Barrier emptied(u32 number) const { return filled(STAGES + number); }

    // A block's jobs are numbered by turns.
    u32 job(u32 turn) const { return blockIdx.x / CLUSTER + turn * (gridDim.x / CLUSTER); }
    bool has(u32 turn) const { return job(turn) < Job::COUNT; }

    void load(const TensorMap& a, const TensorMap& b) const {
        Slot slot(0);
        for (int turn = 0; self == 0 && has(turn); turn++) {
            const Job own(job(turn));
            _Pragma("unroll 1") for (int step = 0; step < STEPS; step++, slot.advance()) {
                emptied(slot.stage).wait(slot.parity ^ 1);
                filled(slot.stage).arrive_expecting(STAGE_BYTES);
                own.load_a(stage(slot.stage), a, step, filled(slot.stage));
                load_b(own, b, step, slot);
            }
        }
    }

    // The block's step number `count`, for which `compute(address)` writes a.
    template <typename Compute> void feed(u32 count, const TensorMap& b, Compute compute) const {
        const Slot slot(count);
        emptied(slot.stage).wait(slot.parity ^ 1);
        if (self == 0) filled(slot.stage).arrive_expecting(B_BYTES), load_b(Job(job(count / STEPS)), b, count % STEPS, slot);
        compute(stage(slot.stage));
        publish_shared();
        __syncwarp();
        if (self % 32 == 0) filled(slot.stage).arrive();
    }

    // Where a is stored along K, the halves of the sums take its groups of 8 rows by turns, so that a warp's rows adjoin.
    template <bool ADDS> void multiply_tile(int turn, Sums& sums) const {
        constexpr int A_SLICE = Job::A_BY_ROWS ? 16 * 128 : 32, B_SLICE = Job::B_BY_ROWS ? 16 * 128 : 32;
        const u64 first_a = Job::A_BY_ROWS ? operand_at(start) : operand_at(start, 16, 2048);
        const u64 first_b = operand_at(start + PAIR_BYTES, Job::B_BY_ROWS ? BOX_BYTES : 16);
        Slot slot(turn * STEPS);
        u32 last = 0;
        if (turn) sync_named(TURN + group, CONSUMERS > 1 ? 256 : 128);
        _Pragma("unroll 1") for (int step = 0; step < STEPS; step++, last = slot.stage, slot.advance()) {
            u64 a = advanced(first_a, slot.stage * STAGE_BYTES), b = advanced(first_b, slot.stage * STAGE_BYTES);
            filled(slot.stage).wait(slot.parity);
            pin(sums[0]), pin(sums[1]);
            wgmma_fence();
            UNROLL for (int i = 0; i < 2 * DEPTH / 16; i++) {
                int slice = i / 2, half = i % 2, down = half * (Job::A_BY_ROWS ? BOX_BYTES : 1024);
                multiply<T, Job::A_BY_ROWS, Job::B_BY_ROWS>(
                    sums[half], advanced(a, down + slice * A_SLICE), advanced(b, slice * B_SLICE), ADDS || step || slice);
            }
            wgmma_commit();
            wgmma_wait<1>();
            if (step) release(last);
        }
        if (CONSUMERS > 1 && has(turn + 1)) arrive_named(TURN + (group + 1) % CONSUMERS, 256);
        wgmma_wait<0>();
        pin(sums[0]), pin(sums[1]);
        release(last);
    }

  private:
    void load_b(const Job& own, const TensorMap& b, int step, Slot slot) const {
        UNROLL for (int box = 0; box < Job::BOXES; box++) {
            if (box % CLUSTER != blockIdx.x % CLUSTER) continue;
            own.load_b(stage(slot.stage) + PAIR_BYTES + box * BOX_BYTES, b, step, box, filled(slot.stage));
        }
    }

    void release(u32 number) const {
        if (self % 32 < CLUSTER) emptied(number).template arrive_in<CLUSTER>(self % 32);
    }
};
