// Ordinary kernels, which between them make the compiler emit what the simulator has to run.

#define KERNEL extern "C" __global__ void
constexpr unsigned kAll = ~0u;

__device__ int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Appends one result after another to a thread's column of a (results, threads) table.
template <class T>
struct Results {
    T* next;
    __device__ explicit Results(T* table) : next(table + thread_index()) {}
    template <class Value>
    __device__ Results& operator<<(Value value) {
        *next = static_cast<T>(value);
        next += gridDim.x * blockDim.x;
        return *this;
    }
};

template <class T>
__device__ void math(const T* first, const T* second, T* table) {
    const T a = first[thread_index()], b = second[thread_index()];
    T sine, cosine;
    sincospi(a, &sine, &cosine);
    Results<T> out(table);
    out << exp(a) << exp2(a) << expm1(a) << log(a) << log2(a) << log10(a) << log1p(a);
    out << sin(a) << cos(a) << tan(a) << sine << cosine << sinh(a) << cosh(a) << tanh(a);
    out << asin(a) << acos(a) << atan(a) << asinh(a) << acosh(a) << atanh(a);
    out << erf(a) << erfc(a) << erfinv(a) << lgamma(a) << rsqrt(a);
    out << pow(a, b) << atan2(a, b) << hypot(a, b);
    out << floor(a) << ceil(a) << trunc(a) << rint(a) << fabs(a) << sqrt(a) << 1 / a << a / b;
    out << fmod(a, b) << fmin(a, b) << fmax(a, b) << copysign(a, b) << a * b + a;
    out << a * T(0.5) * b << (a < b) << (a != b) << isnan(a) << isinf(a) << float(a);
}
KERNEL math_float32(const float* a, const float* b, float* table) { math(a, b, table); }
KERNEL math_float64(const double* a, const double* b, double* table) { math(a, b, table); }

KERNEL fast_math(const float* x, float* table) {
    const float a = x[thread_index()];
    float tangent;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tangent) : "f"(a));
    unsigned shortened;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(shortened) : "f"(a));
    Results<float>(table) << __expf(a) << __logf(a) << __sinf(a) << __cosf(a) << __fdividef(1, a)
                          << __saturatef(a) << tangent << __uint_as_float(shortened);
}

template <class Signed, class Unsigned>
__device__ void integers(Signed a, Signed b, long long* table) {
    const Unsigned u = a, v = b;
    const int shift = b & (8 * sizeof(Signed) - 1);
    Results<long long> out(table);
    out << a / b << a % b << Signed(u / v) << Signed(u % v) << a / 7 << a % 12 << a / 8;
    out << min(a, b) << max(a, b) << Signed(min(u, v)) << Signed(max(u, v)) << abs(a);
    out << Signed(u * v) << Signed(u - v) << Signed(u << shift) << (a >> shift)
        << Signed(u >> shift);
    out << (a < b) << (u < v) << (a & ~b) << __popcll(u) << __clzll(u) << __ffsll(u) << __brevll(u)
        << __umul64hi(u, v);
    out << (long long)(float)(a / 4) << (long long)(double)(a / 4) << (signed char)a << short(a);
}
KERNEL integers_int32(const int* a, const int* b, long long* table) {
    integers<int, unsigned>(a[thread_index()], b[thread_index()], table);
}
KERNEL integers_int64(const long long* a, const long long* b, long long* table) {
    integers<long long, unsigned long long>(a[thread_index()], b[thread_index()], table);
}
// The same for all threads, so the compiler can use the uniform datapath.
KERNEL uniform_int32(int a, int b, long long* table) { integers<int, unsigned>(a, b, table); }
KERNEL uniform_int64(long long a, long long b, long long* table) {
    integers<long long, unsigned long long>(a, b, table);
}

KERNEL narrow(const signed char* bytes, const short* halves, signed char* copy, float* table) {
    __shared__ signed char staged[32];
    const int lane = threadIdx.x;
    staged[lane] = bytes[lane];
    __syncwarp();
    copy[lane] = staged[31 - lane];
    Results<float>(table) << bytes[lane] << halves[lane] << (unsigned char)bytes[31 - lane]
                          << (unsigned short)halves[31 - lane] << staged[lane ^ 1];
}

KERNEL across_lanes(const int* x, int* table) {
    const int a = x[threadIdx.x];
    Results<int> out(table);
    out << __shfl_sync(kAll, a, 5) << __shfl_sync(kAll, a, 3, 8) << __shfl_xor_sync(kAll, a, 9);
    out << __shfl_up_sync(kAll, a, 3) << __shfl_up_sync(kAll, a, 3, 8);
    out << __shfl_down_sync(kAll, a, 3) << __shfl_down_sync(kAll, a, 3, 8);
    out << __ballot_sync(kAll, a > 0) << __any_sync(kAll, a > 0) << __all_sync(kAll, a > 0);
    out << __reduce_add_sync(kAll, a) << __reduce_min_sync(kAll, a) << __reduce_max_sync(kAll, a);
    out << __match_any_sync(kAll, a & 3);
    out << __syncthreads_count(a > 0) << !!__syncthreads_or(a > 0) << !!__syncthreads_and(a > 0);
}

__device__ __noinline__ int collatz_steps(int n) {
    int steps = 0;
    for (; n > 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
    return steps;
}
__device__ __noinline__ int from_neighbour(unsigned lanes, int value) {
    __syncwarp(lanes);
    return __shfl_xor_sync(lanes, value, 2);
}

// Even and odd lanes part, trade among themselves, and then all trade from different branches.
KERNEL divergent(const int* x, int* table) {
    __shared__ int staged[32];
    const int lane = threadIdx.x;
    int value = collatz_steps(x[lane]);
    const unsigned mine = __ballot_sync(kAll, x[lane] % 2) ^ (x[lane] % 2 ? 0 : kAll);
    Results<int> out(table);
    out << value << __shfl_sync(mine, value, __ffs(mine) - 1);
    if (x[lane] % 2) {
        out << from_neighbour(0xaaaaaaaa, value);
        staged[lane] = value;
        __syncwarp();
        out << __shfl_xor_sync(kAll, staged[lane ^ 1] + 1, 1);
    } else {
        out << __shfl_xor_sync(0x55555555, value, 2);
        staged[lane] = collatz_steps(value);
        __syncwarp();
        out << __shfl_xor_sync(kAll, staged[lane ^ 1], 1);
    }
    for (int k = 0; k < x[32]; ++k) value += __shfl_xor_sync(kAll, value, 1 << k);
    out << value;
}

KERNEL big_stack(const int* order, int* table) {
    constexpr int kLength = 3000;
    int squares[kLength];
#pragma unroll 1
    for (int k = 0; k < kLength; ++k) squares[k] = k * k + threadIdx.x;
    Results<int>(table) << squares[order[threadIdx.x]];
}

struct ManyParameters {
    int values[2000];
};
__device__ const short kPrimes[] = {2, 3, 5, 7, 11, 13, 17, 19};
__constant__ int kCubes[] = {0, 1, 8, 27, 64, 125, 216, 343};

KERNEL tables(const __grid_constant__ ManyParameters many, const int* order, int* table) {
    const int k = order[threadIdx.x];
    Results<int>(table) << many.values[k] << many.values[1999 - blockIdx.x] << kPrimes[k % 8]
                        << kCubes[k % 8];
}

__device__ __noinline__ void increment(int* anywhere) { ++*anywhere; }

KERNEL generic_pointers(int* x) {
    __shared__ int staged[32];
    int own = x[threadIdx.x];
    increment(&own);
    staged[threadIdx.x] = own;
    int* const places[] = {staged + threadIdx.x, &own};
    increment(places[own & 1]);
    x[threadIdx.x] = staged[threadIdx.x] + own;
    increment(x + threadIdx.x);
}

KERNEL atomics(const float* x, float* sum, double* wide_sum, int* tickets) {
    atomicAdd(sum, x[thread_index()]);
    atomicAdd(wide_sum, double(x[thread_index()]));
    tickets[1 + thread_index()] = atomicAdd(tickets, 1);
}
