// Stands in for CUDA's header of this name, so that a host compiler can build csrc/cuda unchanged.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#define __global__
#define __device__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__

struct dim3 {
    unsigned x;
    constexpr dim3(unsigned size = 1) : x(size) {}
};
extern dim3 threadIdx, blockIdx, blockDim;

void __syncthreads();
void __syncwarp();
void __barrier_sync_count(unsigned barrier, unsigned threads);
[[noreturn]] inline void __trap() { __builtin_trap(); }

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }

inline double __hiloint2double(int high, int low) {
    const int halves[] = {low, high};
    double number;
    std::memcpy(&number, halves, sizeof number);
    return number;
}

inline void sincospi(double x, double* sine, double* cosine) { sincos(M_PI * x, sine, cosine); }
inline void sincospif(float x, float* sine, float* cosine) {
    *sine = static_cast<float>(sin(M_PI * x));
    *cosine = static_cast<float>(cos(M_PI * x));
}

enum cudaError_t {
    cudaSuccess,
    cudaErrorInvalidDevice,
    cudaErrorInvalidConfiguration,
    cudaErrorLaunchFailure
};
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxSharedMemoryPerBlockOptin };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = struct Stream*;

struct cudaLaunchConfig_t {
    dim3 gridDim;
    dim3 blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
};

namespace shim {

// An H100's.
constexpr int kMultiprocessors = 132;
constexpr int kSharedBytes = 227 * 1024;

void allow_shared_bytes(void (*kernel)(), int bytes);
cudaError_t launch(const cudaLaunchConfig_t& config, void (*kernel)(), void (*call)(const void*),
                   const void* closure);

}  // namespace shim

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int device) {
    return device ? cudaErrorInvalidDevice : cudaSuccess;
}

inline const char* cudaGetErrorString(cudaError_t status) {
    const char* const messages[] = {"no error", "invalid device ordinal", "invalid configuration",
                                    "threads wait at a barrier that others never reach"};
    return messages[status];
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
    *value =
        attribute == cudaDevAttrMultiProcessorCount ? shim::kMultiprocessors : shim::kSharedBytes;
    return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
    shim::allow_shared_bytes(reinterpret_cast<void (*)()>(kernel), bytes);
    return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
    static_assert((sizeof(Parameters) + ...) <= 4096);
    const auto thread = [&] { kernel(arguments...); };
    const auto call = [](const void* closure) { (*static_cast<decltype(&thread)>(closure))(); };
    return shim::launch(*config, reinterpret_cast<void (*)()>(kernel), call, &thread);
}
