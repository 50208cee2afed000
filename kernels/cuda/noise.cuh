// Draws come four columns at a time, so threads that share four columns share the work too.

template <int Width, bool Normal>
INLINE Value<Width> draw(const Team& team, uint64 seed, unsigned step, int stream) {
    T draws[4];
    if constexpr (kTensorCores && Width > 1) {
        // Two threads have the same four columns of two rows. Each draws for one row.
        Value<Width> value;
        const int own = team.lane & 1;
        for_each_run<Width>([&](int r, int j) {
            if (r) return;
            draw_quad<Normal>(draws, seed, team.place(j) >> 2, team.base + team.row(own), step,
                              stream);
            UNROLLED(i, 2) {
                const T other = __shfl_xor_sync(kWholeWarp, own ? draws[i] : draws[2 + i], 4);
                value.at[0][j + i] = own ? other : draws[i];
                value.at[1][j + i] = own ? draws[2 + i] : other;
            }
        });
        return value;
    } else {
        return make<Width>([&](int r, int j) {
            const int column = team.column<Width>(j);
            draw_quad<Normal>(draws, seed, column >> 2, team.base + team.row(r), step, stream);
            return column & 2 ? (column & 1 ? draws[3] : draws[2])
                              : (column & 1 ? draws[1] : draws[0]);
        });
    }
}

// For threads with one number each. Four of them draw four steps, one each, and then trade.
template <int Width, bool Normal, int Direction>
struct Draws {
    T coming[4] = {};

    INLINE Value<Width> next(const Team& team, uint64 seed, unsigned step, int stream, int taken) {
        if (taken % 4 == 0) {
            draw_quad<Normal>(coming, seed, team.lane >> 2, team.base + team.row(0),
                              step + Direction * (team.lane & 3), stream);
            UNROLLED(stage, 2) UNROLLED(i, 4) {
                const int bit = 1 << stage;
                if (i & bit) continue;
                const bool is_upper = team.lane & bit;
                T &lower = coming[i], &upper = coming[i | bit];
                const T other = __shfl_xor_sync(kWholeWarp, is_upper ? lower : upper, bit);
                lower = is_upper ? other : lower, upper = is_upper ? upper : other;
            }
        }
        const T number = coming[0];
        UNROLLED(i, 3) coming[i] = coming[i + 1];
        return constant<Width>(number);
    }
};
