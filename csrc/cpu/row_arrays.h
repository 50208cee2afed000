// Operations that read an array where it lies, at a place of each row's own.
#pragma once

#include <limits>

#include "cpu/matmul.h"
#include "cpu/tile.h"

namespace fastsde::cpu {
namespace {

// Calls visit(place in a value, row in the tile) for each number that is no padding.
template <class T, class Visit>
FASTSDE_INLINE void for_each_number(Tile tile, int width, Visit visit) {
    const int64_t panel = int64_t{tile.depth} * kLanes<T>;
    const int row_step = tile.columns_in_lanes ? kLanes<T> : 1;
    for (int column = 0; column < width; ++column) {
        const int64_t top = tile.columns_in_lanes ? column / kLanes<T> * panel + column % kLanes<T>
                                                  : column * panel;
        for (int row = 0; row < tile.rows; ++row) visit(top + row * row_step, row);
    }
}

// NaN for an index outside the table. `stride` is 0 if all rows share the table.
template <class T>
FASTSDE_OUTLINE void take(Tile tile, Vector<T>* result, int width, const Vector<T>* index,
                          const T* table, int64_t stride, int length) {
    fill(result, int64_t{panels_of<T>(tile, width)} * tile.depth, Vector<T>{});
    for_each_number<T>(tile, width, [=](int64_t place, int row) {
        const T at = reinterpret_cast<const T*>(index)[place];
        reinterpret_cast<T*>(result)[place] = at >= 0 && at < length
                                                  ? table[row * stride + static_cast<int>(at)]
                                                  : std::numeric_limits<T>::quiet_NaN();
    });
}

template <class T>
FASTSDE_OUTLINE void add_taken(Tile tile, const Vector<T>* source, int width,
                               const Vector<T>* index, T* table, int64_t stride, int length) {
    for_each_number<T>(tile, width, [=](int64_t place, int row) {
        const T at = reinterpret_cast<const T*>(index)[place];
        if (at >= 0 && at < length)
            table[row * stride + static_cast<int>(at)] += reinterpret_cast<const T*>(source)[place];
    });
}

// result = x @ matrix, for a contiguous (inputs, outputs) matrix.
template <class T>
FASTSDE_INLINE void vector_times_matrix(T* result, const T* x, const T* matrix, int inputs,
                                        int outputs) {
    using V = Vector<T>;
    for_blocks<6>(vectors_for<T>(outputs), [&](int first, int size) {
        with_constant<6>(size, [&](auto constant) {
            constexpr int kSize = constant;
            const int column = first * kLanes<T>;
            const int last = smaller(kLanes<T>, outputs - column - (kSize - 1) * kLanes<T>);
            V sums[kSize] = {};
            const T* line = matrix + column;
            for (int i = 0; i < inputs; ++i, line += outputs) {
                FASTSDE_UNROLL
                for (int v = 0; v < kSize; ++v) {
                    const V weights = load(line + v * kLanes<T>, v + 1 < kSize ? kLanes<T> : last);
                    sums[v] = multiply_add(splat<V>(x[i]), weights, sums[v]);
                }
            }
            for (int v = 0; v < kSize; ++v)
                store(result + column + v * kLanes<T>, sums[v], v + 1 < kSize ? kLanes<T> : last);
        });
    });
}

// result = matrix @ x, for a contiguous (outputs, inputs) matrix.
template <class T>
FASTSDE_INLINE void matrix_times_vector(T* result, const T* x, const T* matrix, int inputs,
                                        int outputs) {
    using V = Vector<T>;
    for (int first = 0; first < outputs; first += kLanes<T>) {
        const int count = smaller(kLanes<T>, outputs - first);
        V sums[kLanes<T>] = {};
        for (int o = 0; o < count; ++o) {
            const T* const line = matrix + int64_t{first + o} * inputs;
            V sum{};
            for (int i = 0; i < inputs; i += kLanes<T>) {
                const int some = smaller(kLanes<T>, inputs - i);
                sum = multiply_add(load(x + i, some), load(line + i, some), sum);
            }
            sums[o] = sum;
        }
        transpose<T>(sums);
        V total{};
        for (const V& sum : sums) total += sum;
        store(result + first, total, count);
    }
}

// Each row times its own matrix. `scratch` has room for the tile's x and result.
template <class T>
FASTSDE_OUTLINE void multiply_rows(Tile tile, Vector<T>* result, int outputs, const Vector<T>* x,
                                   int inputs, const T* matrices, int64_t stride, bool transposed,
                                   T* scratch) {
    const int64_t width = inputs + outputs;
    store_rows(tile, x, inputs, scratch, width);
    for (int row = 0; row < tile.rows; ++row, matrices += stride) {
        T* const own = scratch + row * width;
        if (transposed) {
            vector_times_matrix(own + inputs, own, matrices, inputs, outputs);
        } else {
            matrix_times_vector(own + inputs, own, matrices, inputs, outputs);
        }
    }
    load_rows(tile, result, outputs, scratch + inputs, width);
}

// Adds each row's outer product to its own contiguous (height, width) matrix.
template <class T>
FASTSDE_OUTLINE void add_outer_products(Tile tile, const Vector<T>* left, int height,
                                        const Vector<T>* right, int width, T* matrices,
                                        T* scratch) {
    const int64_t both = height + width;
    store_rows(tile, left, height, scratch, both);
    store_rows(tile, right, width, scratch + height, both);
    for (int row = 0; row < tile.rows; ++row, scratch += both) {
        for (int i = 0; i < height; ++i, matrices += width) {
            const Vector<T> scale = splat<Vector<T>>(scratch[i]);
            for (int j = 0; j < width; j += kLanes<T>) {
                const int some = smaller(kLanes<T>, width - j);
                const Vector<T> factors = load(scratch + height + j, some);
                store(matrices + j, multiply_add(scale, factors, load(matrices + j, some)), some);
            }
        }
    }
}

}  // namespace
}  // namespace fastsde::cpu
