// A tile is some batch rows of every value. A value is a run of panels, each of `depth` vectors,
// and there are two ways to fill them:
//
// Columns in the lanes: a panel is one vector's worth of columns, with a vector for each row. Any
// number of rows fills its vectors, and rows enter and leave as they are stored.
//
// Rows in the lanes: a panel is one column. Any width fills its vectors, and slices and sums of
// columns move whole vectors. The price is a transposition wherever rows enter or leave.
//
// Lanes past the last column or row hold anything at all, and must never reach a result.
#pragma once

#include "cpu/vector.h"

namespace fastsde::cpu {
namespace {

struct Tile {
    int64_t first_row;
    int rows;
    int depth;
    bool columns_in_lanes;
};

template <class T>
FASTSDE_INLINE int vectors_for(int count) {
    return static_cast<unsigned>(count + kLanes<T> - 1) / kLanes<T>;
}

template <class T>
FASTSDE_INLINE int panels_of(Tile tile, int width) {
    return tile.columns_in_lanes ? vectors_for<T>(width) : width;
}

FASTSDE_INLINE int smaller(int a, int b) { return a < b ? a : b; }

template <class V>
FASTSDE_INLINE void fill(V* target, int64_t count, V value) {
    for (int64_t i = 0; i < count; ++i) target[i] = value;
}

// Transposes `inputs` vectors, padded with zeros, and stores or adds the first `outputs`.
template <class T>
FASTSDE_OUTLINE void transpose_block(Vector<T>* target, int64_t target_stride, int outputs,
                                     const Vector<T>* source, int64_t source_stride, int inputs,
                                     bool add = false) {
    Vector<T> block[kLanes<T>];
    FASTSDE_UNROLL
    for (int i = 0; i < kLanes<T>; ++i)
        block[i] = i < inputs ? source[i * source_stride] : Vector<T>{};
    transpose<T>(block);
    FASTSDE_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) {
        if (i >= outputs) break;
        Vector<T>& slot = target[i * target_stride];
        slot = add ? slot + block[i] : block[i];
    }
}

// Calls visit(first row, rows, column, count) for blocks of at most a vector's worth of columns.
// With rows in the lanes, a block is also at most a vector's worth of rows, or none.
template <class T, class Visit>
FASTSDE_INLINE void for_tile_blocks(Tile tile, int width, Visit visit) {
    const int height = tile.columns_in_lanes ? tile.rows : kLanes<T>;
    const int end = tile.columns_in_lanes ? tile.rows : tile.depth * kLanes<T>;
    for (int first = 0; first < end; first += height) {
        const int rows = smaller(height, tile.rows - first);
        for (int column = 0; column < width; column += kLanes<T>)
            visit(first, rows, column, smaller(kLanes<T>, width - column));
    }
}

// Where the block that starts at this row and column lies in a value.
template <class T>
FASTSDE_INLINE int64_t block_start(Tile tile, int first_row, int column) {
    return int64_t{panels_of<T>(tile, column)} * tile.depth + vectors_for<T>(first_row);
}

// Fills `target`, or adds to it, from read(row in the tile, column, count).
template <class T, bool Add = false, class Read>
FASTSDE_INLINE void read_rows(Tile tile, Vector<T>* target, int width, Read read) {
    const auto visit = [&](int first, int rows, int column, int count) FASTSDE_INLINE_LAMBDA {
        Vector<T> block[kLanes<T>];
        Vector<T>* const place = target + block_start<T>(tile, first, column);
        Vector<T>* const by_row = tile.columns_in_lanes ? place : block;
        for (int row = 0; row < rows; ++row) {
            const Vector<T> values = read(first + row, column, count);
            by_row[row] = Add && tile.columns_in_lanes ? by_row[row] + values : values;
        }
        if (!tile.columns_in_lanes)
            transpose_block<T>(place, tile.depth, count, block, 1, rows, Add);
    };
    for_tile_blocks<T>(tile, width, visit);
}

// Calls write(row in the tile, column, count, values) for all of `source`.
template <class T, class Write>
FASTSDE_INLINE void write_rows(Tile tile, const Vector<T>* source, int width, Write write) {
    const auto visit = [&](int first, int rows, int column, int count) FASTSDE_INLINE_LAMBDA {
        Vector<T> block[kLanes<T>];
        const Vector<T>* by_row = source + block_start<T>(tile, first, column);
        if (!tile.columns_in_lanes) {
            transpose_block<T>(block, 1, rows, by_row, tile.depth, count);
            by_row = block;
        }
        for (int row = 0; row < rows; ++row) write(first + row, column, count, by_row[row]);
    };
    for_tile_blocks<T>(tile, width, visit);
}

// Whether a few columns are quicker to move one number at a time than to transpose.
template <class T>
FASTSDE_INLINE bool is_narrow(Tile tile, int width) {
    return !tile.columns_in_lanes && 4 * width <= kLanes<T>;
}

// For a narrow value: calls visit(a number of the value, the same of `rows`).
template <class Number, class Stored, class Visit>
FASTSDE_INLINE void for_narrow(Tile tile, Number* value, int width, Stored* rows, int64_t stride,
                               Visit visit) {
    if (width == 1 && stride == 1) {
        // Apart, so that the compiler takes whole vectors.
        for (int row = 0; row < tile.rows; ++row) visit(value[row], rows[row]);
        return;
    }
    for (int column = 0; column < width; ++column, value += tile.depth * kLanes<Number>) {
        _Pragma("GCC unroll 4") for (int row = 0; row < tile.rows; ++row)
            visit(value[row], rows[row * stride + column]);
    }
}

// In the rest, `rows` points at the tile's first row.

template <class T>
FASTSDE_OUTLINE void load_rows(Tile tile, Vector<T>* target, int width, const T* rows,
                               int64_t stride) {
    if (is_narrow<T>(tile, width)) {
        fill(target, int64_t{width} * tile.depth, Vector<T>{});
        return for_narrow(tile, reinterpret_cast<T*>(target), width, rows, stride,
                          [](T& number, T stored) { number = stored; });
    }
    read_rows<T>(tile, target, width, [=](int row, int column, int count) FASTSDE_INLINE_LAMBDA {
        return load(rows + row * stride + column, count);
    });
}

template <class T>
FASTSDE_OUTLINE void add_scaled_rows(Tile tile, Vector<T>* target, int width, const T* rows,
                                     int64_t stride, T scale) {
    if (is_narrow<T>(tile, width))
        return for_narrow(tile, reinterpret_cast<T*>(target), width, rows, stride,
                          [=](T& number, T stored) { number += stored * scale; });
    read_rows<T, true>(tile, target, width,
                       [=](int row, int column, int count) FASTSDE_INLINE_LAMBDA {
                           return load(rows + row * stride + column, count) * scale;
                       });
}

// The sum over terms of basis[term] * rows[term].
template <class T, int Terms>
FASTSDE_OUTLINE void combine_rows(Tile tile, Vector<T>* target, int width, const T* const* rows,
                                  const int64_t* row_strides, const T* basis) {
    using V = Vector<T>;
    V weights[Terms];
    const T* starts[Terms];
    int64_t strides[Terms];
    for (int term = 0; term < Terms; ++term) {
        weights[term] = splat<V>(basis[term]);
        starts[term] = rows[term];
        strides[term] = row_strides[term];
    }
    read_rows<T>(tile, target, width, [&](int row, int column, int count) FASTSDE_INLINE_LAMBDA {
        V sum{};
        FASTSDE_UNROLL
        for (int term = 0; term < Terms; ++term) {
            const V values = load(starts[term] + row * strides[term] + column, count);
            sum = multiply_add(values, weights[term], sum);
        }
        return sum;
    });
}

template <class T>
FASTSDE_OUTLINE void store_rows(Tile tile, const Vector<T>* source, int width, T* rows,
                                int64_t stride) {
    if (is_narrow<T>(tile, width))
        return for_narrow(tile, reinterpret_cast<const T*>(source), width, rows, stride,
                          [](T number, T& stored) { stored = number; });
    write_rows<T>(tile, source, width,
                  [=](int row, int column, int count, Vector<T> values) FASTSDE_INLINE_LAMBDA {
                      store(rows + row * stride + column, values, count);
                  });
}

template <class T>
FASTSDE_OUTLINE void add_to_rows(Tile tile, const Vector<T>* source, int width, T* rows,
                                 int64_t stride, T scale) {
    if (is_narrow<T>(tile, width))
        return for_narrow(tile, reinterpret_cast<const T*>(source), width, rows, stride,
                          [=](T number, T& stored) { stored += number * scale; });
    write_rows<T>(tile, source, width,
                  [=](int row, int column, int count, Vector<T> values) FASTSDE_INLINE_LAMBDA {
                      T* target = rows + row * stride + column;
                      store(target, load(target, count) + values * scale, count);
                  });
}

// Copies `source` to panels of `depth` vectors that have columns in the lanes.
template <class T>
FASTSDE_OUTLINE void copy_to_panels(Tile tile, const Vector<T>* source, int width,
                                    Vector<T>* panels, int64_t depth) {
    for_tile_blocks<T>(tile, width, [=](int first, int rows, int column, int count) {
        const Vector<T>* const block = source + block_start<T>(tile, first, column);
        Vector<T>* const target = panels + vectors_for<T>(column) * depth + first;
        if (!tile.columns_in_lanes)
            return transpose_block<T>(target, 1, rows, block, tile.depth, count);
        for (int row = 0; row < rows; ++row) target[row] = block[row];
    });
}

// Adds the sum over the tile's rows to `sums`.
template <class T>
FASTSDE_OUTLINE void add_column_sums(Tile tile, const Vector<T>* source, int width,
                                     Vector<T>* sums) {
    using V = Vector<T>;
    for (int column = 0; column < width; column += kLanes<T>) {
        const V* by_row = source + block_start<T>(tile, 0, column);
        int rows = tile.rows;
        V block[kLanes<T>];
        if (!tile.columns_in_lanes) {
            const int last = vectors_for<T>(rows) - 1;
            const auto in_last = first_lanes<V>(rows - last * kLanes<T>);
            const int count = smaller(kLanes<T>, width - column);
            for (int i = 0; i < count; ++i, by_row += tile.depth) {
                V sum = in_last ? by_row[last] : V{};
                for (int v = 0; v < last; ++v) sum += by_row[v];
                block[i] = sum;
            }
            rows = smaller(rows, kLanes<T>);
            transpose_block<T>(block, 1, rows, block, 1, count);
            by_row = block;
        }
        V even = rows % 2 ? by_row[rows - 1] : V{}, odd{};
        for (int row = 0; row + 1 < rows; row += 2) even += by_row[row], odd += by_row[row + 1];
        *sums++ += even + odd;
    }
}

// The same `row` in each row of the tile.
template <class T>
FASTSDE_OUTLINE void repeat_row(Tile tile, Vector<T>* target, int width, const T* row) {
    if (tile.columns_in_lanes && width > 1) {
        for (int column = 0; column < width; column += kLanes<T>, target += tile.depth)
            fill(target, tile.depth, load(row + column, smaller(kLanes<T>, width - column)));
    } else {
        for (int column = 0; column < width; ++column, target += tile.depth)
            fill(target, tile.depth, splat<Vector<T>>(row[column]));
    }
}

// A value of width 1 meets wider ones, so with columns in the lanes it must be in every lane.
template <class V>
FASTSDE_INLINE void spread_if_single(Tile tile, V* value, int width) {
    if (width != 1 || !tile.columns_in_lanes) return;
    for (int row = 0; row < tile.depth; ++row) value[row] = splat<V>(value[row][0]);
}

}  // namespace
}  // namespace fastsde::cpu
