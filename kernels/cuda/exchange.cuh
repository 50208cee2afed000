// Work that crosses columns. A value is published to a slot in shared memory, the team meets, and
// each thread reads what it needs.

// Products read this many inputs at a time, so slots and weights are padded with zeros to it.
constexpr int kDepth = kTensorCores ? 16 : 4;

template <int Width>
struct Slot {
    T* data;

    // Of a row within the team. With tensor cores, the padding spreads accesses over the banks.
    INLINE T* row(int r) const {
        return data +
               (kTensorCores ? r * (round_up(Width, 32) + 16) + r / 2 * 8 : r * round_up(Width, 4));
    }
    INLINE T* own_row(const Team& team, int r) const {
        return row(kTensorCores ? team.first + r : r);
    }
};

template <int Width>
INLINE Slot<Width> publish(const Team& team, int offset, const Value<Width>& value) {
    const Slot<Width> slot{team.slots + offset};
    for_each_run<Width>([&](int r, int j) {
        Run run;
        UNROLLED(i, kRun) run.at[i] = team.has_column<Width>(j + i) ? value(r, j + i) : T(0);
        if (team.has_column<round_up(Width, kDepth)>(j))
            *reinterpret_cast<Run*>(slot.own_row(team, r) + team.place(j)) = run;
    });
    return slot;
}

// Column j is the sum of the columns sources[k][j], leaving out those that are negative.
template <int In, int Count, int Out>
INLINE Value<Out> regroup(const Team& team, Slot<In> slot, const int (&sources)[Count][Out]) {
    return make<Out>([&](int r, int j) {
        T total = 0;
        UNROLLED(k, Count) {
            const int source = sources[k][team.column<Out>(j)];
            const T term = source < 0 ? T(0) : slot.own_row(team, r)[source];
            total = k ? total + term : term;
        }
        return total;
    });
}

// The product with a matrix of the row's own.
template <int Out, bool Transposed, int In>
INLINE Value<Out> row_matmul(const Team& team, Slot<In> slot, const Table<1>& matrices) {
    return make<Out>([&](int r, int j) {
        const T* const line = matrices.at(0, r) + team.column<Out>(j) * (Transposed ? 1 : In);
        T total = 0;
#pragma unroll 16
        for (int k = 0; k < In; ++k)
            total = fma(slot.own_row(team, r)[k], __ldg(line + k * (Transposed ? Out : 1)), total);
        return total;
    });
}
