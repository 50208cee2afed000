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
    unsigned shortened, even;
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(even) : "f"(a));
    asm volatile("prefetch.global.L2 [%0];" ::"l"(x));
    __threadfence();
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(shortened) : "f"(a));
    Results<float>(table) << __expf(a) << __logf(a) << __sinf(a) << __cosf(a) << __fdividef(1, a)
                          << __saturatef(a) << tangent << __uint_as_float(shortened)
                          << __uint_as_float(even);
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

KERNEL extremes(const int* x, int* table) {
    const int a = x[threadIdx.x], b = x[32 + threadIdx.x], c = x[64 + threadIdx.x];
    Results<int>(table) << min(min(a, b), c) << max(max(a, b), 0) << __vmins2(a, b)
                        << __vmaxu2(a, b) << __viaddmax_s16x2(a, b, c);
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

__device__ __noinline__ int fibonacci(int n) {
    return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}

KERNEL recursive(int* x) { x[threadIdx.x] = fibonacci(x[threadIdx.x]); }

KERNEL big_stack(const int* order, int* table) {
    constexpr int kLength = 3000;
    int squares[kLength];
#pragma unroll 1
    for (int k = 0; k < kLength; ++k) squares[k] = k * k + threadIdx.x;
    Results<int>(table) << squares[order[threadIdx.x]];
}

struct ManyParameters {
    int values[8185];
};
__device__ const short kPrimes[] = {2, 3, 5, 7, 11, 13, 17, 19};
__constant__ int kCubes[] = {0, 1, 8, 27, 64, 125, 216, 343};

KERNEL tables(const __grid_constant__ ManyParameters many, const int* order, int* table) {
    const int k = order[threadIdx.x];
    Results<int>(table) << many.values[k] << many.values[8184 - blockIdx.x] << kPrimes[k % 8]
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

__device__ __noinline__ int item_of(const ManyParameters& many, int k) { return many.values[k]; }

KERNEL parameter_by_reference(const __grid_constant__ ManyParameters many, const int* order,
                              int* table) {
    Results<int>(table) << item_of(many, order[threadIdx.x]);
}

KERNEL __launch_bounds__(1024, 2) spills(volatile float* x) {
    float held[80];
#pragma unroll
    for (int k = 0; k < 80; ++k) held[k] = x[80 * threadIdx.x + k];
#pragma unroll
    for (int k = 0; k < 80; ++k) x[80 * threadIdx.x + k] = held[79 - k];
}

// (16, 8) = (16, 8) x (8, 8) in TF32, and the first 8 rows with the first 4 inputs in double.
KERNEL tensor_cores(const unsigned* a, const unsigned* b, float* c, double* wide) {
    const int group = threadIdx.x / 4, member = threadIdx.x % 4, left = 8 * group + member;
    float2 top = {}, bottom = {};
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(top.x), "+f"(top.y), "+f"(bottom.x), "+f"(bottom.y)
        : "r"(a[left]), "r"(a[left + 64]), "r"(a[left + 4]), "r"(a[left + 68]),
          "r"(b[8 * member + group]), "r"(b[8 * member + group + 32]));
    reinterpret_cast<float2*>(c)[threadIdx.x] = top;
    reinterpret_cast<float2*>(c)[threadIdx.x + 32] = bottom;
    double2 sum = {};
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(sum.x), "+d"(sum.y)
        : "d"(double(__uint_as_float(a[left]))),
          "d"(double(__uint_as_float(b[8 * member + group]))));
    reinterpret_cast<double2*>(wide)[threadIdx.x] = sum;
}

// Loads four 8 x 4 matrices, a register each, and stores them in the opposite order.
KERNEL matrices(const int4* x, int* table, int4* reversed) {
    __shared__ int4 rows[32];
    rows[threadIdx.x] = x[threadIdx.x];
    __syncwarp();
    const unsigned row = __cvta_generic_to_shared(rows + threadIdx.x);
    int a, b, c, d;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "r"(row)
                 : "memory");
    Results<int>(table) << a << b << c << d;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(d),
                 "r"(c), "r"(b), "r"(a)
                 : "memory");
    __syncwarp();
    reversed[threadIdx.x] = rows[threadIdx.x];
}

// Each load of shared memory needs the one before.
KERNEL chase(int* x, int stride, int loads) {
    __shared__ int next[32 * 32];
    int k = threadIdx.x * stride;
    next[k] = k + x[threadIdx.x];
    __syncwarp();
#pragma unroll 1
    for (int load = 0; load < loads; ++load) k = next[k];
    x[threadIdx.x] = k;
}
