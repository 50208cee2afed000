// `regroup`: column j of the result is the sum of x's columns sources[i], for starts[j] <= i <
// starts[j + 1].
#pragma once

#include "cpu/tile.h"

namespace fastsde::cpu {
namespace {

// The distance between the sources of `count` columns if each has one, and that is 0 or 1. Else -1.
FASTSDE_INLINE int even_spacing(const int32_t* starts, const int32_t* sources, int count) {
    const int32_t first = starts[0];
    if (starts[count] != first + count) return -1;
    const int spacing = count > 1 && sources[first + 1] != sources[first];
    for (int i = 0; i < count; ++i) {
        if (starts[i] != first + i || sources[first + i] != sources[first] + i * spacing) return -1;
    }
    return spacing;
}

// One panel, with columns in the lanes. Slices and repeats move whole vectors.
template <class T>
FASTSDE_INLINE void regroup_panel(Vector<T>* result, int64_t depth, int count, const Vector<T>* x,
                                  const int32_t* starts, const int32_t* sources) {
    using V = Vector<T>;
    const int spacing = even_spacing(starts, sources, count);
    if (spacing >= 0) {
        const unsigned source = sources[starts[0]], lane = source % kLanes<T>;
        const V* const panel = x + source / kLanes<T> * depth;
        const int64_t next = lane + count > kLanes<T> ? depth : 0;
        for (int64_t row = 0; row < depth; ++row) {
            if (spacing == 0) {
                result[row] = V{} + panel[row][lane];
            } else if (lane == 0) {
                result[row] = V{} + panel[row];
            } else {
                const V pair[2] = {panel[row], panel[row + next]};
                result[row] = V{} + load(reinterpret_cast<const T*>(pair) + lane);
            }
        }
        return;
    }
    fill(result, depth, V{});
    if (starts[0] == starts[count]) return;
    for (int column = 0; column < count; ++column) {
        T* const sums = reinterpret_cast<T*>(result) + column;
        for (int32_t i = starts[column]; i < starts[column + 1]; ++i) {
            const unsigned source = sources[i];
            const T* const terms =
                reinterpret_cast<const T*>(x + source / kLanes<T> * depth) + source % kLanes<T>;
            for (int64_t at = 0; at < depth * kLanes<T>; at += kLanes<T>) sums[at] += terms[at];
        }
    }
}

// `Size` vectors of each column, with rows in the lanes.
template <int Size, class V>
FASTSDE_INLINE void regroup_vectors(V* result, int64_t depth, int width, const V* x,
                                    const int32_t* starts, const int32_t* sources) {
    for (int column = 0; column < width; ++column, result += depth) {
        V sums[Size] = {};
        for (int32_t i = starts[column]; i < starts[column + 1]; ++i) {
            FASTSDE_UNROLL
            for (int v = 0; v < Size; ++v) sums[v] += x[sources[i] * depth + v];
        }
        FASTSDE_UNROLL
        for (int v = 0; v < Size; ++v) result[v] = sums[v];
    }
}

template <class T>
FASTSDE_OUTLINE void regroup(Tile tile, Vector<T>* result, int width, const Vector<T>* x,
                             const int32_t* starts, const int32_t* sources) {
    const int depth = tile.depth;
    if (tile.columns_in_lanes) {
        for (int column = 0; column < width; column += kLanes<T>, result += depth)
            regroup_panel<T>(result, depth, smaller(kLanes<T>, width - column), x, starts + column,
                             sources);
        return;
    }
    int v = 0;
    for (; v + 8 <= depth; v += 8)
        regroup_vectors<8>(result + v, depth, width, x + v, starts, sources);
    for (; v + 2 <= depth; v += 2)
        regroup_vectors<2>(result + v, depth, width, x + v, starts, sources);
    if (v < depth) regroup_vectors<1>(result + v, depth, width, x + v, starts, sources);
}

template <int Size, class V>
FASTSDE_INLINE void sum_product_vectors(int64_t depth, V* result, int width, const V* a, const V* b,
                                        const int32_t* starts) {
    const int32_t *const sources = starts + width + 1, *pair = sources;
    for (int column = 0; column < width; ++column, result += depth) {
        const int32_t* const end = sources + starts[column + 1];
        // Unlike 0, -0 leaves the sign of a lone product as it is.
        V sums[Size];
        FASTSDE_UNROLL
        for (int v = 0; v < Size; ++v) sums[v] = pair == end ? V{} : -V{};
        for (; pair < end; pair += 2) {
            const V *const left = a + pair[0] * depth, *const right = b + pair[1] * depth;
            FASTSDE_UNROLL
            for (int v = 0; v < Size; ++v) sums[v] += left[v] * right[v];
        }
        FASTSDE_UNROLL
        for (int v = 0; v < Size; ++v) result[v] = sums[v];
    }
}

// A regroup whose terms are each a column of `a` times one of `b`, with rows in the lanes.
template <class V>
FASTSDE_OUTLINE void sum_products(int depth, V* result, int width, const V* a, const V* b,
                                  const int32_t* starts) {
    int v = 0;
    for (; v + 8 <= depth; v += 8)
        sum_product_vectors<8>(depth, result + v, width, a + v, b + v, starts);
    for (; v + 2 <= depth; v += 2)
        sum_product_vectors<2>(depth, result + v, width, a + v, b + v, starts);
    if (v < depth) sum_product_vectors<1>(depth, result + v, width, a + v, b + v, starts);
}

}  // namespace
}  // namespace fastsde::cpu
