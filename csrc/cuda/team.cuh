#pragma once

#include <cuda_runtime.h>

#include "cuda/task.h"

namespace fastsde::cuda {

// The threads that run a command together, as one of them sees it: a group of workers with its
// own rows, or one feeder warp with all the block's. Column c belongs to lane c % lanes.
template <class T>
struct Team {
    int lane;
    int lanes;
    // Of the rows from `first_row` on, `rows` lie within the batch.
    int64_t first_row;
    int rows;
    T* registers;
    int row_columns;
    // Places from `inbox` on are moved by `inbox_shift`, which alternates from step to step.
    int inbox;
    int inbox_shift;

    __device__ __forceinline__ T* at(int32_t place) const {
        return registers + (place >= inbox ? place + inbox_shift : place);
    }

    __device__ __forceinline__ T* rows_of(const Array& array, int64_t step) const {
        return static_cast<T*>(array.data) +
               (step * array.step_stride + first_row * array.row_stride);
    }
};

#define FASTSDE_FOR_OWN_COLUMNS(column, team, width) \
    _Pragma("unroll 1") for (int column = (team).lane; column < (width); column += (team).lanes)

#define FASTSDE_UNROLLED(index, count) \
    _Pragma("unroll") for (int index = 0; index < (count); ++index)

}  // namespace fastsde::cuda
