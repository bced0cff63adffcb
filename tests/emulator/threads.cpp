// Runs a grid one block at a time. A block's threads are coroutines, which switch only at barriers.
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

struct Dim3 { unsigned x, y, z; };
extern "C" { Dim3 threadIdx, blockIdx, blockDim, gridDim; }

namespace {

constexpr int MOST_THREADS = 1024, STACK_BYTES = 128 << 10;

struct Barrier { int live, waiting, generation; };

jmp_buf scheduler, threads[MOST_THREADS];
bool finished[MOST_THREADS], progressed;
int current, created;
void (*body)(void**);
void** parameters;
Barrier block, warps[MOST_THREADS / 32];
unsigned long long words[MOST_THREADS / 32][2][32];

void yield() {
    if (!_setjmp(threads[current])) _longjmp(scheduler, 1);
}

extern "C" void wait_for_change(const int* word) {
    progressed = true;
    for (int seen = *word; *word == seen;) yield();
}

void release_if_full(Barrier& barrier) {
    progressed = true;
    if (barrier.waiting && barrier.waiting == barrier.live) barrier.waiting = 0, barrier.generation++;
}

void wait_at(Barrier& barrier) {
    barrier.waiting++;
    release_if_full(barrier);
    if (barrier.waiting) wait_for_change(&barrier.generation);
}

void thread_main() {
    for (;;) {
        yield();
        body(parameters);
        finished[current] = true;
        block.live--, warps[current / 32].live--;
        release_if_full(block), release_if_full(warps[current / 32]);
    }
}

void create_thread() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&context, thread_main, 0);
    current = created++;
    if (!_setjmp(scheduler)) setcontext(&context);
}

void resume(int thread) {
    current = thread;
    threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / blockDim.x / blockDim.y};
    if (!_setjmp(scheduler)) _longjmp(threads[current], 1);
}

void run_block(int count) {
    block = {count};
    for (int warp = 0; warp * 32 < count; warp++) warps[warp] = {count - warp * 32 < 32 ? count - warp * 32 : 32};
    for (int thread = 0; thread < count; thread++) finished[thread] = false;
    while (block.live) {
        progressed = false;
        for (int thread = 0; thread < count; thread++) {
            if (!finished[thread]) resume(thread);
        }
        if (!progressed) fputs("emulator: the threads of a block wait for each other for ever\n", stderr), abort();
    }
}

}  // namespace

extern "C" void let_others_run() { progressed = true, yield(); }

extern "C" void __syncthreads() { wait_at(block); }

extern "C" const unsigned long long* share_with_warp(unsigned long long word) {
    Barrier& warp = warps[current / 32];
    unsigned long long* shared = words[current / 32][warp.generation % 2];
    shared[current % 32] = word;
    wait_at(warp);
    return shared;
}

extern "C" void run_grid(void (*thread)(void**), void** values, const unsigned* extents) {
    body = thread, parameters = values;
    gridDim = {extents[0], extents[1], extents[2]}, blockDim = {extents[3], extents[4], extents[5]};
    int count = blockDim.x * blockDim.y * blockDim.z;
    while (created < count) create_thread();
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) run_block(count);
}
