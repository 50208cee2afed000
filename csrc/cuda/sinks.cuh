// The commands that write to global memory.
#pragma once

#include "cuda/team.cuh"

namespace fastsde::cuda {

// rows[row][column] = read(the position of that row and column within a register)
template <int Rows, class T, class Read>
__device__ __forceinline__ void store(const Team<T>& team, int width, T* rows, int64_t row_stride,
                                      Read read) {
    FASTSDE_FOR_OWN_COLUMNS(column, team, width) {
        T values[Rows];
        FASTSDE_UNROLLED(row, Rows) values[row] = read(row * team.row_columns + column);
        FASTSDE_UNROLLED(row, Rows) {
            if (row < team.rows) rows[row * row_stride + column] = values[row];
        }
    }
}

template <int Rows, class T>
__device__ __forceinline__ void save(const Team<T>& team, const Command& command, const Task& task,
                                     const Array array, int step) {
    if (command.detail[1]) {
        if (step % task.segment) return;
        step /= task.segment;
    }
    const T* const x = team.at(command.args[0]);
    store<Rows>(team, command.width, team.rows_of(array, step) + command.detail[0],
                array.row_stride, [=](int position) { return x[position]; });
}

template <int Rows, class T>
__device__ __forceinline__ void emit(const Team<T>& team, const Command& command, const Task& task,
                                     const Array trajectory, int step) {
    const T* const before = team.at(command.args[0]);
    const T* const after = team.at(command.args[1]);
    const int64_t end = task.output_starts[step + 1];
    _Pragma("unroll 1") for (int64_t output = task.output_starts[step]; output < end; ++output) {
        const T* const weights = static_cast<const T*>(task.output_weights) + 2 * output;
        const T earlier = weights[0], later = weights[1];
        store<Rows>(
            team, command.width, team.rows_of(trajectory, output + 1), trajectory.row_stride,
            [=](int position) { return before[position] * earlier + after[position] * later; });
    }
}

}  // namespace fastsde::cuda
