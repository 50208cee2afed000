// Linear layers. A seat is the share of a matrix that one thread needs for one run of its outputs,
// as Quads in the order of use.

template <int Out, int In>
struct Matrix {
    static constexpr int kOut = Out, kQuads = round_up(In, kDepth) / (kTensorCores ? 8 : 4);
    static constexpr int kSeats = kTensorCores ? round_up(Out, 16) * 2 : Out;

    // Threads past the last output take a seat that exists, and whose first output is the first.
    static INLINE int seat(const Team& team, int run) {
        if (!kTensorCores) return team.column<Out>(run);
        const int seat = run * kTeamThreads + threadIdx.x;
        return (run + 1) * kTeamThreads <= kSeats || seat < kSeats ? seat : seat % 32;
    }

    template <bool Transposed>
    static INLINE Quad gather(const Array& array, int seat, int quad) {
        Quad weights;
        UNROLLED(e, 4) {
            const int out = kTensorCores ? min(seat / 4 * 2 + e % 2, Out - 1) : seat;
            const int in =
                kTensorCores ? quad / 2 * 16 + seat % 4 * 4 + quad % 2 * 2 + e / 2 : 4 * quad + e;
            const int64 at = Transposed ? in * array.row + out : out * array.row + in;
            weights.at[e] = In % kDepth == 0 || in < In ? __ldg(array.data + at) : T(0);
        }
        return weights;
    }
};

// In registers.
template <int Out, int In, bool Transposed>
struct Held : Matrix<Out, In> {
    using Base = Matrix<Out, In>;
    static constexpr int kUnrolled = Base::kQuads;
    Quad quads[Value<Out>::kRuns][Base::kQuads];

    INLINE Held(const Team& team, const Array& array) {
        UNROLLED(run, Value<Out>::kRuns) UNROLLED(quad, Base::kQuads) {
            quads[run][quad] =
                Base::template gather<Transposed>(array, Base::seat(team, run), quad);
        }
    }
    INLINE Quad operator()(const Team&, int run, int quad) const { return quads[run][quad]; }
};

// In shared or global memory, where a warp reads neighbouring Quads.
template <int Out, int In, bool Transposed>
struct Stored : Matrix<Out, In> {
    using Base = Matrix<Out, In>;
    static constexpr int kUnrolled = 8;
    Quad* quads;

    INLINE explicit Stored(Quad* place) : quads(place) {}

    // By the whole block. Blocks that share the place all write the same numbers to it.
    INLINE void fill(const Array& array) const {
#pragma unroll 4
        for (int i = threadIdx.x; i < Base::kSeats * Base::kQuads; i += blockDim.x)
            quads[i] = Base::template gather<Transposed>(array, i % Base::kSeats, i / Base::kSeats);
    }
    INLINE Quad operator()(const Team& team, int run, int quad) const {
        return (quads + Base::seat(team, run))[quad * Base::kSeats];
    }
};

// The weights are a tensor core's 16 x 8 factor, and the team's eight rows the other.
template <class Weights, int In>
INLINE void multiply_tile(const Team& team, Slot<In> slot, const Weights& weights, int run,
                          Value<Weights::kOut>& result) {
    const int lane = threadIdx.x % 32;
    const Quad* const inputs = reinterpret_cast<const Quad*>(slot.row(lane / 4)) + lane % 4;
    float large[2][4] = {}, small[2][4] = {};
#pragma unroll Weights::kUnrolled
    for (int k = 0; k < Weights::kQuads / 2; ++k) {
        const Quad x = inputs[4 * k];
        UNROLLED(half, 2) {
            const Quad w = weights(team, run, 2 * k + half);
            const Split<4> a(float(w.at[0]), float(w.at[1]), float(w.at[2]), float(w.at[3]));
            const Split<2> b(float(x.at[2 * half]), float(x.at[2 * half + 1]));
            mma(large[half], a.whole, b.whole);
            mma(small[0], a.whole, b.low);
            mma(small[1], a.low, b.whole);
        }
    }
    UNROLLED(r, kRows) UNROLLED(i, kRun) {
        const int e = 2 * i + r;
        result.at[r][run * kRun + i] =
            join_products(large[0][e] + large[1][e], small[0][e] + small[1][e]);
    }
}

template <class Weights, int In>
INLINE void multiply_column(const Team& team, Slot<In> slot, const Weights& weights, int run,
                            Value<Weights::kOut>& result) {
    T sums[kRows][4] = {};
#pragma unroll Weights::kUnrolled
    for (int k = 0; k < Weights::kQuads; ++k) {
        const Quad w = weights(team, run, k);
        UNROLLED(r, kRows) {
            const Quad x = reinterpret_cast<const Quad*>(slot.row(r))[k];
            UNROLLED(e, 4) sums[r][e] = fma(w.at[e], x.at[e], sums[r][e]);
        }
    }
    UNROLLED(r, kRows) result.at[r][run] = (sums[r][0] + sums[r][1]) + (sums[r][2] + sums[r][3]);
}

template <class Weights, int In>
INLINE Value<Weights::kOut> matmul(const Team& team, Slot<In> slot, const Weights& weights) {
    using Result = Value<Weights::kOut>;
    Result result;
#pragma unroll Result::kUnrolled
    for (int run = 0; run < Result::kRuns; ++run) {
        if constexpr (kTensorCores) {
            multiply_tile(team, slot, weights, run, result);
        } else {
            multiply_column(team, slot, weights, run, result);
        }
    }
    return result;
}
