// Values to and from global memory.

// Accesses that take place only if `on`, with no branch. They also say where a pinned address
// points: saying it with __cvta_global_to_generic instead sends NVRTC 13.0 into an endless loop.
#define IF_ON(operand, access) \
    "{ .reg .pred on; setp.ne.b32 on, %" #operand ", 0; @on " access "; }"
#define ACCESSES(Number, type, kind)                                                          \
    INLINE Number read_only(bool on, const Number* place) {                                   \
        Number x = 0;                                                                         \
        asm(IF_ON(1, "ld.global.nc." type " %0, [%2]") : "+" kind(x) : "r"(+on), "l"(place)); \
        return x;                                                                             \
    }                                                                                         \
    INLINE void read(bool on, const Number* place, Number(&x)[1]) {                           \
        asm volatile(IF_ON(1, "ld.global." type " %0, [%2]")                                  \
                     : "+" kind(x[0])                                                         \
                     : "r"(+on), "l"(place)                                                   \
                     : "memory");                                                             \
    }                                                                                         \
    INLINE void read(bool on, const Number* place, Number(&x)[2]) {                           \
        asm volatile(IF_ON(2, "ld.global.v2." type " {%0, %1}, [%3]")                         \
                     : "+" kind(x[0]), "+" kind(x[1])                                         \
                     : "r"(+on), "l"(place)                                                   \
                     : "memory");                                                             \
    }                                                                                         \
    INLINE void write(bool on, Number* place, const Number(&x)[1]) {                          \
        asm volatile(IF_ON(0, "st.global." type " [%1], %2")                                  \
                     :                                                                        \
                     : "r"(+on), "l"(place), kind(x[0])                                       \
                     : "memory");                                                             \
    }                                                                                         \
    INLINE void write(bool on, Number* place, const Number(&x)[2]) {                          \
        asm volatile(IF_ON(0, "st.global.v2." type " [%1], {%2, %3}")                         \
                     :                                                                        \
                     : "r"(+on), "l"(place), kind(x[0]), kind(x[1])                           \
                     : "memory");                                                             \
    }
ACCESSES(float, "f32", "f")
ACCESSES(double, "f64", "d")

// A thread's place in an array or a tape: its first column, in each of its rows.
template <bool PerRow>
struct Cursor {
    uint64 addresses[PerRow ? kRows : 1];
    unsigned step_stride;

    INLINE Cursor(const Team& team, const Array& array, int64 base, int column)
        : step_stride(unsigned(array.step)) {
        UNROLLED(r, PerRow ? kRows : 1) {
            const int64 row = PerRow ? base + team.row(r) : 0;
            addresses[r] = pinned(uint64(array.data + row * array.row + column));
        }
    }

    INLINE T* at(unsigned step, int r) const {
        T* place;
        asm("mad.wide.u32 %0, %1, %2, %3;"
            : "=l"(place)
            : "r"(step * unsigned(sizeof(T))), "r"(step_stride), "l"(addresses[PerRow ? r : 0]));
        return place;
    }
};

// How far a thread's column j lies from its first.
__device__ constexpr int offset_of(int j) { return j / kRun * kSpan + j % kRun; }

// One of the caller's tensors.
template <int Width, bool PerRow = true>
struct Table : Cursor<PerRow> {
    const Team& team;

    INLINE Table(const Team& team, const Array& array)
        : Cursor<PerRow>(team, array, team.base, Width == 1 ? 0 : team.place(0)), team(team) {}

    // ReadOnly: no thread of this launch writes it.
    template <bool ReadOnly = true>
    INLINE Value<Width> load(int step = 0) const {
        return make<Width>([&](int r, int j) {
            const T* const place = this->at(step, r) + (Width == 1 ? 0 : offset_of(j));
            if (Width == 1 || (j / kRun + 1) * kSpan <= Width)
                return ReadOnly ? __ldg(place) : *place;
            if (ReadOnly) return read_only(team.has_column<Width>(j), place);
            return team.has_column<Width>(j) ? *place : T(0);
        });
    }

    INLINE void store(int step, const Value<Width>& value) const {
        for_each_run<Width>([&](int r, int j) {
            T* const place = this->at(step, r) + offset_of(j);
            UNROLLED(i, kRun) {
                const T number[1] = {value(r, j + i)};
                write(team.has_row(r) && team.has_column<Width>(j + i), place + i, number);
            }
        });
    }
};

// An array with no data is all zeros.
template <int Width>
INLINE Value<Width> load_cotangent(const Team& team, const Array& array) {
    return array.data ? Table<Width>(team, array).template load<false>() : constant<Width>(0);
}

// Memory of our own, as (steps, the block's rows, columns). Each value starts on a Run.
struct Tape : Cursor<true> {
    const Team& team;

    INLINE Tape(const Team& team, const Array& array)
        : Cursor<true>(team, array, 0, team.place(0)), team(team) {
        step_stride = pinned(int(step_stride));
    }

    template <int Width>
    INLINE void save(int step, int start, const Value<Width>& value) const {
        for_each_run<Width>([&](int r, int j) {
            T* const place = at(step, r) + start + offset_of(j);
            Run run;
            UNROLLED(i, kRun) run.at[i] = value(r, j + i);
            write(team.has_row(r) && team.has_column<Width>(j), place, run.at);
        });
    }

    template <int Width>
    INLINE Value<Width> restore(int step, int start) const {
        Value<Width> value;
        for_each_run<Width>([&](int r, int j) {
            const T* const place =
                at(step, r) + start + (Width == 1 ? -team.place(0) : offset_of(j));
            Run run = {};
            read(Width == 1 || team.has_column<Width>(j), place, run.at);
            UNROLLED(i, kRun) value.at[r][j + i] = run.at[i];
        });
        return value;
    }
};

// Takes over a value that was fetched a step early, by a product with a 1 that the compiler cannot
// see. It would move a plain copy up to the fetch, and so wait for memory there.
template <int Width>
INLINE Value<Width> arrived(const Task& task, const Value<Width>& fetched) {
    return map<Width>([&](T x) { return x * task.one; }, fetched);
}

// An entry of an int64 array, all of which fit their low word.
INLINE int load_index(const void* indices, int position) {
    return __ldg(reinterpret_cast<const int*>(static_cast<const int64*>(indices) + position));
}

// The terms of a lookup, kept apart so that nothing waits for them until they are summed.
template <int Width, int Count>
struct Terms {
    T basis[Count];
    Value<Width> data[Count];

    INLINE Value<Width> sum() const {
        return make<Width>([&](int r, int j) {
            T total = basis[0] * data[0](r, j);
            UNROLLED(k, Count - 1) total = fma(basis[k + 1], data[k + 1](r, j), total);
            return total;
        });
    }
};

template <int Width, class... Tables>
INLINE Terms<Width, sizeof...(Tables)> look_up(int step, int knot, const Table<1, false>& basis,
                                               const Tables&... data) {
    Terms<Width, sizeof...(Tables)> terms{{}, {data.load(knot)...}};
    UNROLLED(k, int(sizeof...(Tables))) terms.basis[k] = __ldg(basis.at(step, 0) + k);
    return terms;
}

INLINE T not_a_number() { return __int_as_float(0x7fffffff); }

template <int Length, bool PerRow, int Width>
INLINE Value<Width> take(const Table<1, PerRow>& table, int step, const Value<Width>& index) {
    return make<Width>([&](int r, int j) {
        const T at = index(r, j);
        return at >= 0 && at < Length ? __ldg(table.at(step, r) + int(at)) : not_a_number();
    });
}
