// The main loop of our GEMMs, on Hopper. `gemm.cu` and `split_gemm.cu` have the kernels around it.
//
// Blocks are persistent. Their first warpgroups are consumers, which take turns: one multiplies a tile with WGMMA while
// the others run the epilogues of the tiles before. A thread of the last orders TMA's loads into a ring of stages.
// Consumers whose job needs a TEAM do not take turns: all multiply each stage.
// With a prologue, the loads bring its INPUTS in place of a, and FEEDERS warpgroups turn them into a, a stage each.
#pragma once
#include "gemm_jobs.cuh"

enum Named { TURN = 1, GROUP = 4 };  // barrier names, one of each for each consumer

// What TMA brings for a: itself, or a prologue's large inputs.
struct Sources { TensorMap of[2]; };

template <typename T_, typename Job_, int CONSUMERS_, int FEEDERS_, int INPUTS, int STAGES> struct MainLoop {
    using T = T_;
    using Job = Job_;
    using Sums = typename Job::Sums;
    static constexpr int CONSUMERS = CONSUMERS_, FEEDERS = FEEDERS_, CLUSTER = Job::CLUSTER, STEPS = Job::STEPS;
    static constexpr int THREADS = 128 * (CONSUMERS + FEEDERS + 1);
    static constexpr int A_ROOM = INPUTS * Job::A_ROOM, B_BYTES = Job::B_BYTES, STAGE_BYTES = A_ROOM + B_BYTES;
    static constexpr bool BY_TURNS = CONSUMERS > Job::TEAM;
    static_assert(!FEEDERS || STAGES % FEEDERS == 0, "a stage keeps its feeder, or a wait could pass a round early");

    // A step's place in the ring, and whether that is on an odd round.
    struct Slot {
        u32 stage, parity;

        Slot(u32 count) : stage(count % STAGES), parity(count / STAGES % 2) {}
        void advance() {
            if (++stage == STAGES) stage = 0, parity ^= 1;
        }
    };

    u32 barriers = aligned_shared(), resident = barriers + 1024, start = resident + Job::RESIDENT_BYTES;
    int group = __shfl_sync(0xffffffffu, threadIdx.x / 128, 0), self = threadIdx.x % 128;
    int member = group % Job::TEAM;

    MainLoop() {
        if (threadIdx.x == 0) {
            for (int at = 0; at < STAGES; at++) landed(at).init(1), fed(at).init(4), emptied(at).init(4 * Job::TEAM * CLUSTER);
            resident_landed().init(1);
            publish_shared();
        }
        sync_cluster<CLUSTER>();
    }

    u32 stage(u32 number) const { return start + number * STAGE_BYTES; }
    u32 own_tile() const { return stage(STAGES) + group * (Job::BOXES * PAIR_BYTES / Job::TEAM); }
    Barrier landed(u32 number) const { return {barriers + 8 * number}; }
    Barrier fed(u32 number) const { return landed(STAGES + number); }
    Barrier emptied(u32 number) const { return landed(2 * STAGES + number); }
    Barrier resident_landed() const { return landed(3 * STAGES); }

    // A block's jobs are numbered by turns.
    u32 job(u32 turn) const { return blockIdx.x / CLUSTER + turn * (gridDim.x / CLUSTER); }
    bool has(u32 turn) const { return job(turn) < Job::COUNT; }

    void load(const Sources& a, const TensorMap& b) const {
        if constexpr (Job::RESIDENT_BYTES) {
            if (self) return;
            resident_landed().arrive_expecting(Job::RESIDENT_BYTES);
            Job::load_resident(resident, b, resident_landed());
        }
        Slot slot(0);
        for (int turn = 0; self == 0 && has(turn); turn++) {
            const Job own(job(turn));
            _Pragma("unroll 1") for (int step = 0; step < STEPS; step++, slot.advance()) {
                const u32 to = stage(slot.stage);
                const Barrier arrival = landed(slot.stage);
                emptied(slot.stage).wait(slot.parity ^ 1);
                arrival.arrive_expecting(INPUTS * Job::A_BYTES + B_BYTES);
                UNROLL for (int input = 0; input < INPUTS; input++) {
                    own.load_a(to + input * Job::A_ROOM, a.of[input], step, arrival);
                }
                if constexpr (B_BYTES) {
                    UNROLL for (int box = 0; box < Job::BOXES; box++) {
                        if (box % CLUSTER != blockIdx.x % CLUSTER) continue;
                        own.load_b(to + A_ROOM + box * BOX_BYTES, b, step, box, arrival);
                    }
                }
            }
        }
    }

    // For the block's step number `count`, `compute(stage, wait)` writes a over the first input.
    template <typename Compute> void feed(u32 count, Compute compute) const {
        const Slot slot(count);
        compute(stage(slot.stage), [&] { landed(slot.stage).wait(slot.parity); });
        publish_shared();
        __syncwarp();
        if (self % 32 == 0) fed(slot.stage).arrive();
    }

    // How far a consumer has come with a tile.
    struct Progress {
        Sums sums = {};
        Slot slot;
        int step = 0;
        u32 last = 0;  // the stage that the tensor cores may still be reading

        Progress(int turn) : slot(turn * STEPS) {}
    };

    // Starts the steps before `end`, and leaves the last one running.
    template <typename Meanwhile> void multiply_until(Progress& own, int end, Meanwhile meanwhile) const {
        _Pragma("unroll 1") for (; own.step < end; own.step++, own.last = own.slot.stage, own.slot.advance()) {
            u32 a = stage(own.slot.stage), b = B_BYTES ? a + A_ROOM : resident + own.step * (Job::RESIDENT_BYTES / STEPS);
            if constexpr (FEW_STAGES) release_last<0>(own);
            (FEEDERS ? fed(own.slot.stage) : landed(own.slot.stage)).wait(own.slot.parity);
            wgmma_fence();
            Job::template multiply_step<T>(own.sums, a, b, own.step, member);
            wgmma_commit();
            if constexpr (!FEW_STAGES) release_last<1>(own);
            meanwhile(own.step);
        }
    }

    // All the steps, once it is this consumer's turn. `meanwhile(step)` runs while the tensor cores work.
    template <typename Meanwhile> void multiply_tile(int turn, Progress& own, Meanwhile meanwhile) const {
        if (Job::RESIDENT_BYTES) resident_landed().wait(0);
        if (turn) sync_named(TURN + group, BY_TURNS ? 256 : 128);
        multiply_until(own, STEPS, meanwhile);
        if (BY_TURNS && has(turn + 1)) arrive_named(TURN + (group + 1) % CONSUMERS, 256);
    }

    void finish(Progress& own) const {
        wgmma_wait<0>();
        UNROLL for (auto& each : own.sums.at) pin(each);
        release(own.last);
    }

  private:
    // With few stages, one is released before the next step starts: the other member keeps the tensor cores busy.
    static constexpr bool FEW_STAGES = Job::TEAM > 1 && STAGES <= 3;

    template <int PENDING> void release_last(const Progress& own) const {
        wgmma_wait<PENDING>();
        if (own.step) release(own.last);
    }

    void release(u32 number) const {
        if (self % 32 < CLUSTER) emptied(number).template arrive_in<CLUSTER>(self % 32);
    }
};
