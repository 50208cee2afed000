// Each kernel has a fault if `planted` is 1, and is right if it is 0.

#define KERNEL extern "C" __global__ void

__device__ int opposite() { return blockDim.x - 1 - threadIdx.x; }
__device__ void barrier_unless(int planted) {
    if (!planted) __syncthreads();
}
// Lets one warp come late, so that the order of two accesses is known.
__device__ void delay(bool late, volatile int* x) {
    if (late) x[128 + threadIdx.x] = x[128 + threadIdx.x] + 1;
}

KERNEL shared_read_after_write(int* x, int planted) {
    __shared__ volatile int staged[64];
    staged[threadIdx.x] = 0;
    __syncthreads();
    if (threadIdx.x < 32) staged[threadIdx.x] = threadIdx.x + 1;
    barrier_unless(planted);
    delay(threadIdx.x >= 32, x);
    x[threadIdx.x] = staged[opposite() + x[128 + threadIdx.x] / 2];
}

KERNEL shared_write_after_read(int* x, int planted) {
    __shared__ volatile int staged[64];
    staged[threadIdx.x] = 0;
    __syncthreads();
    x[threadIdx.x] = staged[opposite()];
    barrier_unless(planted);
    if (threadIdx.x >= 32) staged[threadIdx.x] = static_cast<volatile int*>(x)[128] + 1;
}

KERNEL shared_write_after_write(int*, int planted) {
    __shared__ volatile int staged[32];
    staged[threadIdx.x % 32] = planted ? threadIdx.x : threadIdx.x % 32;
}

KERNEL unwritten_shared(int* x, int planted) {
    __shared__ int staged[64];
    if (threadIdx.x >= planted) staged[threadIdx.x] = threadIdx.x;
    __syncthreads();
    x[threadIdx.x] = staged[opposite()];
}

KERNEL global_between_warps(volatile int* x, int planted) {
    x[threadIdx.x] = threadIdx.x;
    barrier_unless(planted);
    x[64 + threadIdx.x] = x[opposite()];
}

KERNEL global_overwritten(volatile int* x, int planted) {
    x[64 + threadIdx.x] = x[opposite()];
    barrier_unless(planted);
    x[threadIdx.x] = 0;  // what it held before the launch, which is no excuse
}

KERNEL reads_other_block(volatile int* x, int planted) {
    if (threadIdx.x) return;
    x[blockIdx.x] = 1;
    if (blockIdx.x == 1) x[2] = x[1 - planted];
}

KERNEL overwrites_other_block(volatile int* x, int planted) {
    if (blockIdx.x == 0) x[2] = x[planted];
    if (blockIdx.x == 1) x[1] = x[3] + 1;
}

// Every block packs the same values to the same place, and reads them back.
KERNEL packs_other_values(volatile int* x, int planted) {
    x[threadIdx.x] = threadIdx.x + planted * blockIdx.x;
    __syncthreads();
    x[64 * (1 + blockIdx.x) + threadIdx.x] = x[opposite()];
}

KERNEL packs_twice(volatile int* x, int planted) {
    if (blockIdx.x == 0) x[threadIdx.x] = threadIdx.x + planted;
    x[threadIdx.x] = threadIdx.x;
}

KERNEL packs_without_barrier(volatile int* x, int planted) {
    x[threadIdx.x] = threadIdx.x;
    barrier_unless(planted && blockIdx.x == 1);
    x[64 * (1 + blockIdx.x) + threadIdx.x] = x[opposite()];
}

KERNEL bytes_of_one_word(char* x, int planted) { x[planted ? 0 : blockIdx.x] = 1 + blockIdx.x; }

KERNEL reads_unfinished_sum(int* x, int planted) {
    atomicAdd(x, threadIdx.x);
    __syncthreads();
    if (blockIdx.x == 1) x[2] = x[1 - planted];
}

KERNEL non_coherent_load(int* x, int planted) {
    x[threadIdx.x] = threadIdx.x;
    __syncthreads();
    x[64 + threadIdx.x] = planted ? __ldg(x + opposite()) : x[opposite()];
}

KERNEL global_overrun(int* x, int planted) { x[192 + threadIdx.x + planted] = 1; }

KERNEL shared_overrun(int*, int planted) {
    __shared__ volatile int staged[64];
    staged[threadIdx.x + planted] = 1;
}

KERNEL stack_overrun(int* x, int planted) {
    int own[64];
#pragma unroll 1
    for (int k = 0; k < 64; ++k) own[k] = x[k];
    x[64 + threadIdx.x] = own[x[0] + 63 + planted];
}

KERNEL misaligned_global(int* x, int planted) {
    reinterpret_cast<int4*>(x + planted)[threadIdx.x % 32] = make_int4(1, 2, 3, 4);
}

KERNEL misaligned_shared(int* x, int planted) {
    __shared__ __align__(8) int staged[130];
    reinterpret_cast<long long*>(staged + planted)[threadIdx.x] = threadIdx.x;
    __syncthreads();
    x[threadIdx.x] = staged[1 + opposite()];
}

KERNEL barrier_deadlock(int*, int planted) {
    asm volatile("bar.sync %0, 64;" ::"r"(1 + planted * (threadIdx.x / 32)));
}

KERNEL warp_deadlock(int* x, int planted) {
    const unsigned low = planted ? 0x1ffff : 0xffff;
    x[threadIdx.x] = __shfl_xor_sync(threadIdx.x % 32 < 16 ? low : ~0xffffu, threadIdx.x, 1);
    __syncwarp();
}

KERNEL shuffle_from_exited_lane(int* x, int planted) {
    if (threadIdx.x % 32 >= 32 - planted) return;
    x[threadIdx.x] = __shfl_xor_sync(~0u, threadIdx.x, 1);
}

KERNEL unknown_instruction(int* x, int planted) {
    if (planted) atomicMax(x + threadIdx.x, 1);
}

KERNEL __launch_bounds__(128) copy(const int* source, int* destination) {
    destination[threadIdx.x] = source[threadIdx.x];
}

KERNEL many_registers(volatile float* x) {
    float held[80];
#pragma unroll
    for (int k = 0; k < 80; ++k) held[k] = x[80 * threadIdx.x + k];
#pragma unroll
    for (int k = 0; k < 80; ++k) x[80 * threadIdx.x + k] = held[79 - k];
}
