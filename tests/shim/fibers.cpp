// Runs a kernel on the host: blocks in turn, and a block's threads as fibers that switch only at
// barriers. Each runs as far ahead of the others as it may, so a missing barrier changes results.
//
// This file is never instrumented. It tells ThreadSanitizer that barriers, and nothing else, order
// the fibers, and AddressSanitizer where the block's shared memory ends.
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdlib>
#include <map>
#include <mutex>

#include "cuda/task.h"
#include "cuda_runtime.h"

// Null unless that sanitizer's runtime is loaded.
extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
[[gnu::weak]] void __asan_poison_memory_region(const volatile void* address, size_t size);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* address, size_t size);
}

dim3 threadIdx, blockIdx, blockDim;

namespace fastsde::cuda {
// Twice the limit, so that an overrun of even the largest block lands in poisoned bytes.
Pack<char> shared_memory[2 * shim::kSharedBytes / sizeof(Pack<char>)];
}  // namespace fastsde::cuda

namespace {

using fastsde::cuda::kMaxThreads;
using fastsde::cuda::kWarp;
using fastsde::cuda::shared_memory;

constexpr size_t kStackBytes = 256 << 10;
constexpr size_t kDefaultSharedBytes = 48 << 10;
constexpr unsigned kNamedBarriers = 16;
constexpr unsigned kWithoutOrdering = 1;

struct Barrier {
    unsigned arrived;
    unsigned generation;
    // A thread may reach this barrier again before the others have left it. Alternating keeps what
    // it did in between from seeming to have happened before they left.
    int64_t clocks[2];
};

struct Fiber {
    void* jump_buffer[5];
    void* sanitizer_fiber;
    bool exists;
    bool finished;
    const Barrier* barrier;
    unsigned generation;
};

Fiber scheduler, fibers[kMaxThreads];
Barrier named_barriers[kNamedBarriers], warp_barriers[kMaxThreads / kWarp];
int64_t block_start, block_end;
void (*call_kernel)(const void*);
const void* kernel_closure;
bool last_thread_first;
std::map<void (*)(), size_t> allowed_shared_bytes;
std::mutex one_launch_at_a_time;

void release(int64_t& clock) {
    if (__tsan_release) __tsan_release(&clock);
}

void acquire(int64_t& clock) {
    if (__tsan_acquire) __tsan_acquire(&clock);
}

// The builtin jumps make no system call, unlike swapcontext, and no sanitizer intercepts them.
[[gnu::noinline]] void jump(Fiber& to) { __builtin_longjmp(to.jump_buffer, 1); }

[[gnu::noinline]] void switch_fiber(Fiber& from, Fiber& to) {
    if (__builtin_setjmp(from.jump_buffer)) return;
    if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.sanitizer_fiber, kWithoutOrdering);
    jump(to);
}

void serve_blocks() {
    Fiber& self = fibers[threadIdx.x];
    for (;;) {
        switch_fiber(self, scheduler);
        acquire(block_start);
        call_kernel(kernel_closure);
        release(block_end);
        self.finished = true;
    }
}

[[gnu::noinline]] void create_fiber(unsigned thread) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp =
        mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (context.uc_stack.ss_sp == MAP_FAILED) std::abort();
    context.uc_stack.ss_size = kStackBytes;
    makecontext(&context, serve_blocks, 0);
    if (__tsan_create_fiber) fibers[thread].sanitizer_fiber = __tsan_create_fiber(0);
    fibers[thread].exists = true;
    threadIdx.x = thread;
    if (!__builtin_setjmp(scheduler.jump_buffer)) setcontext(&context);
}

void wait_at(Barrier& barrier, unsigned threads) {
    Fiber& self = fibers[threadIdx.x];
    self.barrier = &barrier;
    self.generation = barrier.generation;
    int64_t& clock = barrier.clocks[barrier.generation % 2];
    release(clock);
    if (++barrier.arrived == threads) {
        barrier.arrived = 0;
        ++barrier.generation;
    }
    switch_fiber(self, scheduler);
    self.barrier = nullptr;
    acquire(clock);
}

// False if it deadlocks.
bool run_block() {
    for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].finished = false;
    release(block_start);
    for (unsigned running = blockDim.x; running;) {
        bool moved = false;
        for (unsigned turn = 0; turn < blockDim.x; ++turn) {
            threadIdx.x = last_thread_first ? blockDim.x - 1 - turn : turn;
            Fiber& fiber = fibers[threadIdx.x];
            if (fiber.finished || (fiber.barrier && fiber.barrier->generation == fiber.generation))
                continue;
            switch_fiber(scheduler, fiber);
            moved = true;
            running -= fiber.finished;
        }
        if (!moved) return false;
    }
    acquire(block_end);
    return true;
}

void abandon_block() {
    for (Fiber& fiber : fibers) fiber = {};
    for (Barrier& barrier : named_barriers) barrier = {};
    for (Barrier& barrier : warp_barriers) barrier = {};
}

}  // namespace

void __syncthreads() { wait_at(named_barriers[0], blockDim.x); }
void __syncwarp() { wait_at(warp_barriers[threadIdx.x / kWarp], kWarp); }

void __barrier_sync_count(unsigned barrier, unsigned threads) {
    if (barrier >= kNamedBarriers || threads % kWarp) std::abort();
    wait_at(named_barriers[barrier], threads);
}

void shim::allow_shared_bytes(void (*kernel)(), int bytes) {
    const std::lock_guard lock(one_launch_at_a_time);
    allowed_shared_bytes[kernel] = bytes;
}

cudaError_t shim::launch(const cudaLaunchConfig_t& config, void (*kernel)(),
                         void (*call)(const void*), const void* closure) {
    const std::lock_guard lock(one_launch_at_a_time);
    const size_t shared_bytes = config.dynamicSmemBytes;
    if (!config.gridDim.x || config.blockDim.x > kMaxThreads ||
        shared_bytes >
            allowed_shared_bytes.try_emplace(kernel, kDefaultSharedBytes).first->second) {
        return cudaErrorInvalidConfiguration;
    }
    if (__asan_poison_memory_region) {
        __asan_poison_memory_region(shared_memory, sizeof shared_memory);
        __asan_unpoison_memory_region(shared_memory, shared_bytes);
    }
    if (__tsan_get_current_fiber) scheduler.sanitizer_fiber = __tsan_get_current_fiber();
    blockDim = config.blockDim;
    call_kernel = call;
    kernel_closure = closure;
    for (unsigned thread = 0; thread < blockDim.x; ++thread) {
        if (!fibers[thread].exists) create_fiber(thread);
    }
    for (blockIdx.x = 0; blockIdx.x < config.gridDim.x; ++blockIdx.x) {
        // Blocks take opposite orders in turn, since either order alone hides half of all races.
        last_thread_first = blockIdx.x % 2;
        // All ones is NaN: what a block reads before writing it spoils the result.
        std::memset(static_cast<void*>(shared_memory), 0xFF, shared_bytes);
        if (!run_block()) {
            abandon_block();
            return cudaErrorLaunchFailure;
        }
    }
    return cudaSuccess;
}
