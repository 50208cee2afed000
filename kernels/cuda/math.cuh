// The functions of the operations' table: CUDA's accurate ones, never its fast ones.
namespace math {

using ::abs, ::exp, ::floor, ::fma, ::sqrt, ::tanh;

// The long and rare ones are called, which keeps a step small for the instruction cache.
__device__ __noinline__ T cos(T x) { return ::cos(x); }
__device__ __noinline__ T erf(T x) { return ::erf(x); }
__device__ __noinline__ T fmod(T x, T y) { return ::fmod(x, y); }
__device__ __noinline__ T pow(T x, T y) { return ::pow(x, y); }
__device__ __noinline__ T sin(T x) { return ::sin(x); }

using ::expm1, ::log, ::log1p;
INLINE T log1p_exp(T x) { return log1p(exp(x)); }

// How many terms of the Poisson distribution's tail lie above `uniform`.
__device__ __noinline__ T poisson_count(T rate, T uniform) {
    T term = exp(-rate), tail = -expm1(-rate), count = 0;
    while (uniform < tail && (count < rate || term > T(1e-9)) && count < 160)
        count += 1, term *= rate / count, tail -= term;
    return count;
}

}  // namespace math
