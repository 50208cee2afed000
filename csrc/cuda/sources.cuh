// The commands that bring values into shared memory. None depends on the state, so feeders can
// run them a step ahead. Several rows are read before any is written, so their latencies overlap.
#pragma once

#include "cuda/functions.cuh"
#include "cuda/team.cuh"
#include "shared/philox.h"

namespace fastsde::cuda {

// result[row][column] = read(row, column)
template <int RowsInFlight = 4, class T, class Read>
__device__ __forceinline__ void fill(const Team<T>& team, const Command& command, Read read) {
    T* const result = team.at(command.result);
    _Pragma("unroll 1") for (int first = 0; first < team.rows; first += RowsInFlight) {
        FASTSDE_FOR_OWN_COLUMNS(column, team, command.width) {
            T values[RowsInFlight];
            // Repeating the last row avoids a branch, which would keep the loads apart.
            FASTSDE_UNROLLED(i, RowsInFlight)
            values[i] = read(min(first + i, team.rows - 1), column);
            FASTSDE_UNROLLED(i, RowsInFlight) {
                if (first + i < team.rows)
                    result[(first + i) * team.row_columns + column] = values[i];
            }
        }
    }
}

template <class T>
__device__ __forceinline__ void constant(const Team<T>& team, const Command& command) {
    const T number = static_cast<T>(__hiloint2double(command.detail[1], command.detail[0]));
    fill(team, command, [=](int, int) { return number; });
}

template <class T>
__device__ __forceinline__ void load(const Team<T>& team, const Command& command, const Array array,
                                     int step) {
    const T* const rows = team.rows_of(array, step) + command.detail[0];
    fill(team, command, [=](int row, int column) { return rows[row * array.row_stride + column]; });
}

template <class T>
__device__ __forceinline__ void lookup(const Team<T>& team, const Command& command,
                                       const Array* arrays, int step) {
    const int64_t knot = static_cast<const int64_t*>(arrays[0].data)[step];
    const T* const basis = static_cast<const T*>(arrays[1].data) + step * arrays[1].step_stride;
    const int terms = command.detail[0];
    const T* rows[kMaxLookupTerms];
    int64_t strides[kMaxLookupTerms];
    T factors[kMaxLookupTerms];
    FASTSDE_UNROLLED(term, kMaxLookupTerms) {
        const int present = min(term, terms - 1);
        rows[term] = team.rows_of(arrays[2 + present], knot);
        strides[term] = arrays[2 + present].row_stride;
        factors[term] = basis[present];
    }
    fill<8 / sizeof(T)>(team, command, [&](int row, int column) {
        T sum = 0;
        FASTSDE_UNROLLED(term, kMaxLookupTerms) {
            const T value = rows[term][row * strides[term] + column];
            sum = term < terms ? math::fma(factors[term], value, sum) : sum;
        }
        return sum;
    });
}

template <class T>
__device__ __forceinline__ void collect(const Team<T>& team, const Command& command,
                                        const Task& task, const Array trajectory, int step) {
    const T* const x = team.at(max(command.args[0], 0));
    const T* const result = team.at(command.result);
    const int64_t end = task.output_starts[step + 1];
    int64_t output = task.output_starts[step];
    fill(team, command, [&](int row, int column) {
        return command.args[0] == kNowhere ? T{0} : x[row * team.row_columns + column];
    });
    _Pragma("unroll 1") for (; output < end; ++output) {
        const T weight = static_cast<const T*>(task.output_weights)[2 * output + command.detail[0]];
        if (weight == 0) continue;
        const T* const rows = team.rows_of(trajectory, output + 1);
        fill(team, command, [&](int row, int column) {
            return math::fma(weight, rows[row * trajectory.row_stride + column],
                             result[row * team.row_columns + column]);
        });
    }
}

template <class T>
__device__ __forceinline__ T uniform(uint64_t word) {
    return static_cast<T>(static_cast<uint32_t>(word) >> 8) * T{0x1p-24};
}

// Four neighbouring columns, as in fastsde/program/philox.py.
template <class T>
__device__ __forceinline__ void draw_quad(T (&values)[4], bool normal, uint64_t seed, uint64_t quad,
                                          uint64_t row, uint64_t step, uint64_t stream) {
    uint64_t words[4] = {quad, row, step, stream};
    philox(words, seed);
    FASTSDE_UNROLLED(i, 4) values[i] = uniform<T>(words[i]);
    if (!normal) return;
    FASTSDE_UNROLLED(pair, 2) {
        const float tail = static_cast<float>((static_cast<uint32_t>(words[2 * pair]) >> 1) | 1);
        const T radius = math::sqrt(-2 * math::log(tail * T{0x1p-31}));
        T sine, cosine;
        math::sincospi(2 * values[2 * pair + 1], &sine, &cosine);
        values[2 * pair] = radius * cosine;
        values[2 * pair + 1] = radius * sine;
    }
}

// A thread makes four columns at once, whoever owns them.
template <class T>
__device__ __forceinline__ void draw(const Team<T>& team, const Command& command, uint64_t seed,
                                     uint64_t step) {
    constexpr int kSize = Pack<T>::kSize;
    const int quads = (command.width + 3) / 4;
    FASTSDE_FOR_OWN_COLUMNS(item, team, quads * team.rows) {
        const int row = item / quads, quad = item % quads;
        T values[4];
        draw_quad(values, command.op == Op::normal, seed, quad, team.first_row + row, step,
                  command.detail[0]);
        auto* const packs =
            reinterpret_cast<Pack<T>*>(team.at(command.result) + row * team.row_columns + 4 * quad);
        FASTSDE_UNROLLED(part, 4 / kSize) {
            Pack<T> pack;
            // Products read the columns that pad a register, so those stay zero.
            FASTSDE_UNROLLED(i, kSize) {
                pack.items[i] =
                    4 * quad + part * kSize + i < command.width ? values[part * kSize + i] : 0;
            }
            packs[part] = pack;
        }
    }
}

}  // namespace fastsde::cuda
