// The commands that compute, in shared memory. Rows beyond the batch are computed and ignored.
#pragma once

#include "cuda/functions.cuh"
#include "cuda/team.cuh"

namespace fastsde::cuda {

template <int Rows, int Arity, class T, class Function>
__device__ __forceinline__ void pointwise(const Team<T>& team, const Command& command,
                                          Function function) {
    T* const result = team.at(command.result);
    FASTSDE_FOR_OWN_COLUMNS(column, team, command.width) {
        T args[Rows][3] = {};
        FASTSDE_UNROLLED(i, Arity) {
            const T* const arg =
                team.at(command.args[i]) + (command.broadcast >> i & 1 ? 0 : column);
            FASTSDE_UNROLLED(row, Rows) args[row][i] = arg[row * team.row_columns];
        }
        FASTSDE_UNROLLED(row, Rows) {
            result[row * team.row_columns + column] =
                function(args[row][0], args[row][1], args[row][2]);
        }
    }
}

// A warp reads consecutive packs of the weight and one pack of x, so no two lanes clash in a bank.
// The order of the sums does not depend on Rows, nor the result on the batch size.
template <int Rows, class T>
__device__ __forceinline__ void matmul(const Team<T>& team, const Command& command,
                                       const char* image) {
    constexpr int kSize = Pack<T>::kSize;
    // As many packs as fit in registers beside the sums.
    constexpr int kInFlight = Rows == 1 ? 8 : kSize;
    const int packs = (command.detail[0] + kSize - 1) / kSize;
    const int row_packs = team.row_columns / kSize;
    const auto* const x = reinterpret_cast<const Pack<T>*>(team.at(command.args[0]));
    const auto epilogue = static_cast<Epilogue>(command.detail[2]);

    FASTSDE_FOR_OWN_COLUMNS(column, team, command.width) {
        const auto* const weights =
            reinterpret_cast<const Pack<T>*>(image + command.detail[1]) + column;
        T sums[Rows][kSize] = {};
        const auto accumulate = [&](int pack, const Pack<T> weight) {
            FASTSDE_UNROLLED(row, Rows) {
                const Pack<T> inputs = x[row * row_packs + pack];
                FASTSDE_UNROLLED(i, kSize)
                sums[row][i] = math::fma(inputs.items[i], weight.items[i], sums[row][i]);
            }
        };
        if (command.args[1] != kNowhere) {
            FASTSDE_UNROLLED(row, Rows)
            sums[row][0] = team.at(command.args[1])[row * team.row_columns + column];
        }
        int pack = 0;
        _Pragma("unroll 1") for (; pack + kInFlight <= packs; pack += kInFlight) {
            Pack<T> held[kInFlight];
            FASTSDE_UNROLLED(i, kInFlight) held[i] = weights[(pack + i) * command.width];
            FASTSDE_UNROLLED(i, kInFlight) accumulate(pack + i, held[i]);
        }
        _Pragma("unroll 1") for (; pack < packs; ++pack)
            accumulate(pack, weights[pack * command.width]);

        FASTSDE_UNROLLED(row, Rows) {
            const int position = row * team.row_columns + column;
            T sum = sums[row][0] + sums[row][1];
            if constexpr (kSize == 4) sum += sums[row][2] + sums[row][3];
            if (epilogue == Epilogue::relu && sum < 0) sum = 0;
            if (epilogue == Epilogue::relu_slope && team.at(command.args[2])[position] <= 0)
                sum = 0;
            team.at(command.result)[position] = sum;
        }
    }
}

template <int Rows, class T>
__device__ __forceinline__ void regroup(const Team<T>& team, const Command& command,
                                        const int32_t* starts) {
    const int32_t* const sources = starts + command.width + 1;
    const T* const x = team.at(command.args[0]);
    T* const result = team.at(command.result);
    FASTSDE_FOR_OWN_COLUMNS(column, team, command.width) {
        T sums[Rows] = {};
        const int end = starts[column + 1];
        _Pragma("unroll 4") for (int i = starts[column]; i < end; ++i) {
            FASTSDE_UNROLLED(row, Rows) sums[row] += x[row * team.row_columns + sources[i]];
        }
        FASTSDE_UNROLLED(row, Rows) result[row * team.row_columns + column] = sums[row];
    }
}

}  // namespace fastsde::cuda
