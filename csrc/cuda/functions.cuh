// The `math` that shared/operations.h asks for: CUDA's accurate functions, not its fast ones.
#pragma once

#include <cuda_runtime.h>

namespace fastsde::cuda::math {

#define FASTSDE_UNARY(inlining, name, function)                                 \
    static __device__ inlining float name(float x) { return ::function##f(x); } \
    static __device__ inlining double name(double x) { return ::function(x); }

FASTSDE_UNARY(__forceinline__, abs, fabs)
FASTSDE_UNARY(__forceinline__, sqrt, sqrt)
FASTSDE_UNARY(__forceinline__, exp, exp)
FASTSDE_UNARY(__forceinline__, tanh, tanh)
// The long and rare ones are called, which keeps the loop small for the instruction cache.
FASTSDE_UNARY(__noinline__, expm1, expm1)
FASTSDE_UNARY(__noinline__, log, log)
FASTSDE_UNARY(__noinline__, log1p, log1p)
FASTSDE_UNARY(__noinline__, sin, sin)
FASTSDE_UNARY(__noinline__, cos, cos)
FASTSDE_UNARY(__noinline__, erf, erf)
#undef FASTSDE_UNARY

static __device__ __forceinline__ float log1p_exp(float x) { return log1p(exp(x)); }
static __device__ __forceinline__ double log1p_exp(double x) { return log1p(exp(x)); }

static __device__ __noinline__ float pow(float x, float y) { return ::powf(x, y); }
static __device__ __noinline__ double pow(double x, double y) { return ::pow(x, y); }

static __device__ __forceinline__ float fma(float x, float y, float z) { return ::fmaf(x, y, z); }
static __device__ __forceinline__ double fma(double x, double y, double z) {
    return ::fma(x, y, z);
}

static __device__ __forceinline__ void sincospi(float x, float* sine, float* cosine) {
    ::sincospif(x, sine, cosine);
}
static __device__ __forceinline__ void sincospi(double x, double* sine, double* cosine) {
    ::sincospi(x, sine, cosine);
}

}  // namespace fastsde::cuda::math
