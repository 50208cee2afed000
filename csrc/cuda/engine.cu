#include <cuda_runtime.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#include "cuda/engine.h"
#include "cuda/jump.cuh"
#include "cuda/solve.cuh"

namespace fastsde::cuda {
namespace {

constexpr int kSetupThreads = 128;
constexpr int kBlocksPerWeight = 8;

// The description travels as kernel arguments, of which every driver takes 4 KB. Unlike a copy
// from host memory, those never block, and a CUDA graph keeps them by value.
struct Parcel {
    static constexpr int kWords = 1000;
    int32_t words[kWords];
};

__global__ void upload(int32_t* target, int count, const __grid_constant__ Parcel parcel) {
    for (int i = threadIdx.x; i < count; i += blockDim.x) target[i] = parcel.words[i];
}

template <class T>
__global__ void pack_weights(const Task task) {
    constexpr int kSize = Pack<T>::kSize;
    const Weight weight =
        reinterpret_cast<const Weight*>(task.tables)[blockIdx.x / kBlocksPerWeight];
    const Array array =
        reinterpret_cast<const Array*>(task.image + task.arrays_offset)[weight.array];
    const int64_t input_stride = weight.transposed ? array.row_stride : 1;
    const int64_t output_stride = weight.transposed ? 1 : array.row_stride;
    const int count = (weight.inputs + kSize - 1) / kSize * weight.outputs;
    const int first = blockIdx.x % kBlocksPerWeight * kSetupThreads + threadIdx.x;
    for (int position = first; position < count; position += kBlocksPerWeight * kSetupThreads) {
        const T* const values =
            static_cast<const T*>(array.data) + position % weight.outputs * output_stride;
        Pack<T> pack;
        FASTSDE_UNROLLED(i, kSize) {
            const int input = position / weight.outputs * kSize + i;
            pack.items[i] = input < weight.inputs ? values[input * input_stride] : 0;
        }
        reinterpret_cast<Pack<T>*>(task.image + weight.offset)[position] = pack;
    }
}

using Kernel = void (*)(Task);

template <class T>
Kernel solver(int rows_per_thread) {
    switch (rows_per_thread) {
        case 1:
            return solve<T, 1>;
        case 2:
            return solve<T, 2>;
        case 4:
            return solve<T, 4>;
    }
    throw std::invalid_argument("A thread takes 1, 2 or 4 rows.");
}

void check(cudaError_t status, const char* action) {
    if (status == cudaSuccess) return;
    cudaGetLastError();  // Reported once, not again by the next call.
    throw std::runtime_error(std::string("CUDA could not ") + action + ": " +
                             cudaGetErrorString(status));
}

template <class... Parameters, class... Arguments>
void enqueue(const Launch& launch, void (*kernel)(Parameters...), int64_t blocks, int threads,
             int shared_bytes, const Arguments&... arguments) {
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(static_cast<unsigned>(blocks));
    config.blockDim = dim3(threads);
    config.dynamicSmemBytes = shared_bytes;
    config.stream = static_cast<cudaStream_t>(launch.stream);
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

template <class T>
void run_as(const Launch& launch) {
    const Task& task = launch.task;
    const size_t words = launch.description.size() / sizeof(int32_t);
    for (size_t first = 0; first < words; first += Parcel::kWords) {
        const int count = static_cast<int>(std::min<size_t>(Parcel::kWords, words - first));
        Parcel parcel{};
        std::memcpy(parcel.words, &launch.description[first * sizeof(int32_t)],
                    count * sizeof(int32_t));
        enqueue(launch, upload, 1, kSetupThreads, 0, const_cast<int32_t*>(task.tables) + first,
                count, parcel);
    }
    if (task.weight_count) {
        enqueue(launch, pack_weights<T>, task.weight_count * kBlocksPerWeight, kSetupThreads, 0,
                task);
    }
    const int rows = task.groups * task.rows_per_thread;
    const int threads = task.groups * task.lanes + task.feeder_warps * kWarp;
    enqueue(launch, solver<T>(task.rows_per_thread), (task.batch + rows - 1) / rows, threads,
            launch.shared_bytes, task);
}

}  // namespace

Card open_card(int device) {
    Card card;
    check(cudaSetDevice(device), "select the device");
    check(cudaDeviceGetAttribute(&card.multiprocessors, cudaDevAttrMultiProcessorCount, device),
          "describe the device");
    check(
        cudaDeviceGetAttribute(&card.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "describe the device");
    for (const int rows : {1, 2, 4}) {
        for (const Kernel kernel : {solver<float>(rows), solver<double>(rows)}) {
            check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                       card.shared_bytes),
                  "load the kernels");
        }
    }
    return card;
}

void run(const Launch& launch) {
    check(cudaSetDevice(launch.device), "select the device");
    return launch.element_size == sizeof(float) ? run_as<float>(launch) : run_as<double>(launch);
}

void run_jump(const JumpStep& step, int device, void* stream) {
    check(cudaSetDevice(device), "select the device");
    Launch launch{};
    launch.stream = stream;
    const int64_t blocks = (step.rows * quads_per_row(step) + kJumpThreads - 1) / kJumpThreads;
    enqueue(launch, step.element_size == sizeof(float) ? jump<float> : jump<double>, blocks,
            kJumpThreads, 0, step);
}

}  // namespace fastsde::cuda
