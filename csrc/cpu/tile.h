// A tile holds each column of a value as one or two vectors, with one batch row in each lane.
//
// So any width fills its vectors, sums and slices of columns move whole vectors, and a product
// needs only broadcast weights. The price is a transposition wherever rows enter or leave.
#pragma once

#include "cpu/vector.h"

namespace fastsde::cpu {
namespace {

struct Tile {
    int64_t first_row;
    // Lanes past these hold anything at all, and must never reach a result.
    int rows;
    int vectors;
};

// Calls visit(column, count) for each block of a vector's worth of columns.
template <class T, class Visit>
FASTSDE_INLINE void for_column_blocks(int width, Visit visit) {
    int column = 0;
    for (; column + kLanes<T> <= width; column += kLanes<T>) visit(column, kLanes<T>);
    if (column < width) visit(column, width - column);
}

// Fills `target`, or adds to it, from read(row in the tile, column, count).
template <class T, bool Add = false, class Read>
FASTSDE_INLINE void read_rows(Tile tile, Vector<T>* target, int width, Read read) {
    for (int vector = 0; vector < tile.vectors; ++vector) {
        for_column_blocks<T>(width, [&](int column, int count) FASTSDE_INLINE_LAMBDA {
            Vector<T> block[kLanes<T>];
            FASTSDE_UNROLL
            for (int lane = 0; lane < kLanes<T>; ++lane) {
                const int row = vector * kLanes<T> + lane;
                block[lane] = row < tile.rows ? read(row, column, count) : Vector<T>{};
            }
            transpose<T>(block);
            FASTSDE_UNROLL
            for (int i = 0; i < kLanes<T>; ++i) {
                if (i >= count) continue;
                Vector<T>& slot = target[(column + i) * tile.vectors + vector];
                slot = Add ? slot + block[i] : block[i];
            }
        });
    }
}

// Passes get(index of a vector) to write(row in the tile, column, count, values), zero-padded.
template <class T, class Get, class Write>
FASTSDE_INLINE void write_rows(Tile tile, int width, Get get, Write write) {
    for (int vector = 0; vector < tile.vectors; ++vector) {
        for_column_blocks<T>(width, [&](int column, int count) FASTSDE_INLINE_LAMBDA {
            Vector<T> block[kLanes<T>];
            FASTSDE_UNROLL
            for (int i = 0; i < kLanes<T>; ++i) {
                block[i] = i < count ? get((column + i) * tile.vectors + vector) : Vector<T>{};
            }
            transpose<T>(block);
            FASTSDE_UNROLL
            for (int lane = 0; lane < kLanes<T>; ++lane) {
                const int row = vector * kLanes<T> + lane;
                if (row < tile.rows) write(row, column, count, block[lane]);
            }
        });
    }
}

// In the rest, `rows` points at the tile's first row.

template <class T>
FASTSDE_OUTLINE void load_rows(Tile tile, Vector<T>* target, int width, const T* rows,
                               int64_t stride) {
    read_rows<T>(tile, target, width, [=](int row, int column, int count) FASTSDE_INLINE_LAMBDA {
        return load(rows + row * stride + column, count);
    });
}

template <class T>
FASTSDE_OUTLINE void add_scaled_rows(Tile tile, Vector<T>* target, int width, const T* rows,
                                     int64_t stride, T scale) {
    read_rows<T, true>(tile, target, width,
                       [=](int row, int column, int count) FASTSDE_INLINE_LAMBDA {
                           return load(rows + row * stride + column, count) * scale;
                       });
}

template <class T, class Get>
FASTSDE_INLINE void store_rows(Tile tile, int width, T* rows, int64_t stride, Get get) {
    write_rows<T>(tile, width, get,
                  [=](int row, int column, int count, Vector<T> values) FASTSDE_INLINE_LAMBDA {
                      store(rows + row * stride + column, values, count);
                  });
}

template <class T>
FASTSDE_OUTLINE void add_to_rows(Tile tile, const Vector<T>* source, int width, T* rows,
                                 int64_t stride, T scale) {
    write_rows<T>(
        tile, width, [=](int i) { return source[i] * scale; },
        [=](int row, int column, int count, Vector<T> values) FASTSDE_INLINE_LAMBDA {
            T* target = rows + row * stride + column;
            store(target, load(target, count) + values, count);
        });
}

// Adds the sum over the tile's rows to `sums`, which is padded to whole vectors.
template <class T>
FASTSDE_OUTLINE void add_column_sums(Tile tile, const Vector<T>* source, int width, T* sums) {
    using V = Vector<T>;
    const auto first = first_lanes<V>(tile.rows), second = first_lanes<V>(tile.rows - kLanes<T>);
    const int last = tile.vectors - 1;
    for_column_blocks<T>(width, [&](int column, int count) FASTSDE_INLINE_LAMBDA {
        V block[kLanes<T>];
        FASTSDE_UNROLL
        for (int i = 0; i < kLanes<T>; ++i) {
            const V* pair = source + (column + (i < count ? i : 0)) * tile.vectors;
            block[i] = (first ? pair[0] : V{}) + (second ? pair[last] : V{});
        }
        transpose<T>(block);
        FASTSDE_UNROLL
        for (int span = kLanes<T> / 2; span > 0; span >>= 1) {
            FASTSDE_UNROLL
            for (int i = 0; i < span; ++i) block[i] += block[i + span];
        }
        store(sums + column, load(sums + column) + block[0]);
    });
}

// The sum over terms of basis[term] * rows[term]. The rows `ahead` are fetched for the next step.
template <class T, int Terms>
FASTSDE_OUTLINE void combine_rows(Tile tile, Vector<T>* target, int width, const T* const* rows,
                                  const int64_t* strides, const int64_t* ahead, const T* basis) {
    using V = Vector<T>;
    V weights[Terms];
    for (int term = 0; term < Terms; ++term) weights[term] = splat<V>(basis[term]);
    read_rows<T>(tile, target, width, [&](int row, int column, int count) FASTSDE_INLINE_LAMBDA {
        V sum{};
        FASTSDE_UNROLL
        for (int term = 0; term < Terms; ++term) {
            const T* source = rows[term] + row * strides[term] + column;
            __builtin_prefetch(source + ahead[term], 0, 2);
            sum = multiply_add(load(source, count), weights[term], sum);
        }
        return sum;
    });
}

}  // namespace
}  // namespace fastsde::cpu
