// The trajectory. What the next output needs is fetched while a step runs.

template <int Width>
struct Emitter {
    const Task& task;
    const Table<Width> trajectory;
    int next = 0, end = 0;
    T weights[2] = {};

    INLINE Emitter(const Task& task, const Team& team, const Value<Width>& first)
        : task(task), trajectory(team, task.trajectory) {
        trajectory.store(0, first);
    }
    INLINE void fetch() {
        UNROLLED(i, 2)
        weights[i] = read_only(next < task.outputs, task.output_weights + 2 * next + i);
    }
    INLINE void look_ahead(int step) {
        end = load_index(task.output_starts, step + 1);
        fetch();
    }

    INLINE void emit(const Value<Width>& before, const Value<Width>& after) {
#pragma unroll 1
        while (next < end) {
            const auto blend = [&](T a, T b) { return a * weights[0] + b * weights[1]; };
            trajectory.store(++next, map<Width>(blend, before, after));
            if (next < end) fetch();
        }
    }
};

template <int Width>
struct Collector {
    const Task& task;
    const Table<Width> trajectory;
    int next, begin;
    T weights[2] = {};
    Value<Width> pending = {};
    // The cotangents that this step's outputs give the states before and after it.
    Value<Width> sides[2];

    INLINE Collector(const Task& task, const Team& team, int stop)
        : task(task),
          trajectory(team, task.trajectory),
          next(task.trajectory.data ? load_index(task.output_starts, stop) - 1 : -1),
          begin(load_index(task.output_starts, stop - 1)) {
        fetch();
    }
    INLINE void fetch() {
        if (next < 0) return;
        UNROLLED(i, 2) weights[i] = __ldg(task.output_weights + 2 * next + i);
        pending = trajectory.load(next + 1);
    }

    INLINE void collect(int step) {
        sides[0] = sides[1] = constant<Width>(0);
#pragma unroll 1
        while (next >= begin) {
            UNROLLED(i, 2) {
                const auto add = [&](T sum, T x) {
                    return weights[i] ? fma(weights[i], x, sum) : sum;
                };
                sides[i] = map<Width>(add, sides[i], pending);
            }
            --next;
            fetch();
        }
        begin = load_index(task.output_starts, max(step - 1, 0));
    }
};
