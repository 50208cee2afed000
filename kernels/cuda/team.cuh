// Who holds what. A team of threads shares out the columns of a few rows, and every value of a step
// lives in their registers.

#define INLINE __device__ __forceinline__
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

// A thread's neighbouring columns, and the columns that the team covers at once.
constexpr int kRun = kTensorCores ? 2 : 1;
constexpr int kSpan = kLanes * kRun;
constexpr int kTeamThreads = kTensorCores ? 4 * kLanes : kLanes;
constexpr unsigned kWholeWarp = ~0u;

__device__ constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }
__device__ constexpr int round_up(int a, int b) { return divide_up(a, b) * b; }

struct alignas(16) Quad {
    T at[4];
};
struct alignas(kRun * sizeof(T)) Run {
    T at[kRun];
};

extern __shared__ Quad shared[];

// A tensor as (steps, rows, columns). A stride is zero along an axis that is shared.
struct Array {
    T* data;
    int64 step, row;
};

// Hides how a number was made, so that the compiler keeps it rather than make it again in each
// step.
INLINE int pinned(int x) {
    asm volatile("" : "+r"(x));
    return x;
}
INLINE uint64 pinned(uint64 x) {
    asm volatile("" : "+l"(x));
    return x;
}

struct Team {
    int lane;
    // This thread's first row within the block, and how many the block has.
    int first, count;
    // The block's first row within the batch.
    int64 base;
    // Shared memory, through which columns change hands.
    T* slots;
    // A warp with no rows takes no steps.
    bool is_idle;

    INLINE Team(int64 first_row, int rows) : count(pinned(rows)), base(first_row) {
        const unsigned thread = threadIdx.x, team = kTeamThreads > 32 ? 0 : thread / kTeamThreads;
        lane = pinned(int(kTensorCores ? thread / 4 : thread % kLanes));
        first = pinned(int(kTensorCores ? thread % 4 * kRows : team * kRows));
        slots = reinterpret_cast<T*>(shared) + kWeightNumbers +
                (kTeamThreads > 32 ? 0 : pinned(int(team * kSlotNumbers)));
        is_idle = kTeamThreads <= 32 && !kTensorCores && __all_sync(kWholeWarp, first >= count);
    }

    // Rows past the batch repeat its last, and are never stored.
    INLINE int row(int r) const { return min(first + r, count - 1); }
    INLINE bool has_row(int r) const { return first + r < count; }

    INLINE int place(int j) const { return j / kRun * kSpan + lane * kRun + j % kRun; }
    template <int Width>
    INLINE bool has_column(int j) const {
        return (j / kRun + 1) * kSpan <= Width || place(j) < Width;
    }
    // Places past the width hold anything, except that a value of width 1 is in all of them.
    template <int Width>
    INLINE int column(int j) const {
        return Width == 1 ? 0 : has_column<Width>(j) ? place(j) : Width - 1;
    }

    INLINE void sync() const { kTeamThreads > 32 ? __syncthreads() : __syncwarp(); }
};

template <int Width>
struct Value {
    static constexpr int kRuns = divide_up(Width, kSpan), kColumns = kRuns * kRun;
    // Very wide values go to local memory, which keeps the code short.
    static constexpr int kUnrolled = kRuns <= 16 ? kRuns : 1;
    T at[kRows][kColumns];

    INLINE T operator()(int r, int j) const { return at[r][Width == 1 ? 0 : j]; }
};

// visit(r, j), for the first column of each of this thread's runs.
template <int Width, class Visit>
INLINE void for_each_run(Visit visit) {
#pragma unroll Value < Width> ::kUnrolled
    for (int run = 0; run < Value<Width>::kRuns; ++run) {
        UNROLLED(r, kRows) visit(r, run * kRun);
    }
}

template <int Width, class Compute>
INLINE Value<Width> make(Compute compute) {
    Value<Width> value;
    for_each_run<Width>([&](int r, int j) {
        UNROLLED(i, kRun) value.at[r][j + i] = compute(r, j + i);
    });
    return value;
}

template <int Width, class Operation, class... Arguments>
INLINE Value<Width> map(Operation operation, const Arguments&... arguments) {
    return make<Width>([&](int r, int j) { return operation(arguments(r, j)...); });
}

template <int Width>
INLINE Value<Width> constant(T number) {
    return make<Width>([&](int, int) { return number; });
}
