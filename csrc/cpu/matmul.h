// Register-blocked products: a tile with a weight, and the outer products of a weight's gradient.
#pragma once

#include "cpu/tile.h"
#include "shared/program.h"

namespace fastsde::cpu {
namespace {

// The sums of a block fill the registers, but for its inputs and one broadcast weight.
constexpr int largest_block(int vectors) { return vectors == 2 && kVectorRegisters == 16 ? 6 : 12; }

// Calls visit(first, size) for blocks of nearly equal size: a small last block would stall.
template <class Visit>
FASTSDE_INLINE void for_blocks(int total, int largest, Visit visit) {
    const int count = (total + largest - 1) / largest;
    const int size = total / count, larger = total % count;
    for (int block = 0, first = 0; block < count; ++block) {
        visit(first, size + (block < larger));
        first += size + (block < larger);
    }
}

// Calls visit(size) with the size as a compile-time constant.
template <int Largest, class Visit>
FASTSDE_INLINE void with_constant(int size, Visit visit) {
    if (size == Largest) {
        visit(std::integral_constant<int, Largest>{});
    } else if constexpr (Largest > 1) {
        with_constant<Largest - 1>(size, visit);
    }
}

// sums[i][v] += the sum over k of scalars[i * Across + k * Along] * vectors[k * Pitch + v]
template <int Across, int Along, int Pitch, class V, int Size, int Vectors>
FASTSDE_INLINE void accumulate(V (&sums)[Size][Vectors], const Lane<V>* scalars, const V* vectors,
                               int depth) {
    _Pragma("GCC unroll 4") for (int k = 0; k < depth; ++k, scalars += Along, vectors += Pitch) {
        FASTSDE_UNROLL
        for (int i = 0; i < Size; ++i) {
            const V scalar = splat<V>(scalars[i * Across]);
            FASTSDE_UNROLL
            for (int v = 0; v < Vectors; ++v)
                sums[i][v] = multiply_add(scalar, vectors[v], sums[i][v]);
        }
    }
}

template <int Size, int Vectors, class Visit>
FASTSDE_INLINE void for_each_sum(Visit visit) {
    FASTSDE_UNROLL
    for (int i = 0; i < Size; ++i) {
        FASTSDE_UNROLL
        for (int v = 0; v < Vectors; ++v) visit(i, v);
    }
}

// Lays out weight[output * output_stride + input * input_stride] in the order `multiply` reads it.
template <class T>
void pack(T* packed, const T* weight, int outputs, int inputs, int64_t output_stride,
          int64_t input_stride, int vectors) {
    for_blocks(outputs, largest_block(vectors), [&](int first, int size) {
        for (int input = 0; input < inputs; ++input) {
            for (int i = 0; i < size; ++i)
                *packed++ = weight[(first + i) * output_stride + input * input_stride];
        }
    });
}

template <class T>
struct Product {
    Vector<T>* result;
    const Vector<T>* x;
    const T* packed;
    int outputs, inputs;
    // Either may be null.
    const Vector<T>* addend;
    const Vector<T>* relu_output;
    Epilogue epilogue;
};

template <class T, int Size, int Vectors>
FASTSDE_OUTLINE void multiply_block(const Product<T>& product, int first) {
    using V = Vector<T>;
    const int at = first * Vectors;
    V sums[Size][Vectors];
    const auto each = [](auto visit) FASTSDE_INLINE_LAMBDA { for_each_sum<Size, Vectors>(visit); };
    if (product.addend) {
        each([&](int i, int v) { sums[i][v] = product.addend[at + i * Vectors + v]; });
    } else {
        each([&](int i, int v) { sums[i][v] = V{}; });
    }
    accumulate<1, Size, Vectors>(sums, product.packed + int64_t{first} * product.inputs, product.x,
                                 product.inputs);
    V* const result = product.result + at;
    if (product.epilogue == Epilogue::relu) {
        each([&](int i, int v) { result[i * Vectors + v] = sums[i][v] < 0 ? V{} : sums[i][v]; });
    } else if (product.epilogue == Epilogue::relu_slope) {
        const V* const output = product.relu_output + at;
        each([&](int i, int v) {
            result[i * Vectors + v] = output[i * Vectors + v] <= 0 ? V{} : sums[i][v];
        });
    } else {
        each([&](int i, int v) { result[i * Vectors + v] = sums[i][v]; });
    }
}

template <class T, int Vectors>
void multiply(const Product<T>& product) {
    constexpr int largest = largest_block(Vectors);
    for_blocks(product.outputs, largest, [&](int first, int size) {
        with_constant<largest>(
            size, [&](auto constant) { multiply_block<T, constant, Vectors>(product, first); });
    });
}

// Several steps' rows are gathered first, so that the gradient is read and written less often.
template <class T>
constexpr int kPendingRows = 8 * kLanes<T>;

// gradient += the sum over rows of outer(left, right)
template <class T>
struct OuterProducts {
    // [pairs of vectors of columns][height][2], so that a flush walks straight through it.
    Vector<T>* gradient;
    int height, width;
    // [height][kPendingRows]
    T* left;
    // [pairs of vectors of columns][kPendingRows][2]
    Vector<T>* right;
    int32_t& pending;

    FASTSDE_OUTLINE void add(Tile tile, const Vector<T>* new_left,
                             const Vector<T>* new_right) const {
        if (pending + tile.vectors * kLanes<T> > kPendingRows<T>) flush();
        T* const lefts = left + pending;
        for (int64_t i = 0; i < height; ++i) {
            store(lefts + i * kPendingRows<T>, new_left[i * tile.vectors]);
            if (tile.vectors == 2)
                store(lefts + i * kPendingRows<T> + kLanes<T>, new_left[2 * i + 1]);
        }
        Vector<T>* const rights = right + 2 * pending;
        write_rows<T>(
            tile, width, [=](int i) { return new_right[i]; },
            [=](int row, int column, int, Vector<T> values) FASTSDE_INLINE_LAMBDA {
                const int vector = static_cast<unsigned>(column) / kLanes<T>;
                rights[(vector & ~1) * kPendingRows<T> + 2 * row + (vector & 1)] = values;
            });
        pending += tile.rows;
    }

    void flush() const {
        int column = 0;
        for (; column + kLanes<T> < width; column += 2 * kLanes<T>) flush_columns<2>(column);
        if (column < width) flush_columns<1>(column);
        pending = 0;
    }

  private:
    template <int Vectors>
    void flush_columns(int column) const {
        constexpr int largest = largest_block(Vectors);
        for_blocks(height, largest, [&](int first, int size) {
            with_constant<largest>(
                size, [&](auto constant) { flush_block<constant, Vectors>(first, column); });
        });
    }

    template <int Size, int Vectors>
    FASTSDE_OUTLINE void flush_block(int64_t first, int column) const {
        using V = Vector<T>;
        V sums[Size][Vectors];
        for_each_sum<Size, Vectors>([&](int i, int v) { sums[i][v] = V{}; });
        accumulate<kPendingRows<T>, 1, 2>(sums, left + first * kPendingRows<T>,
                                          right + column / kLanes<T> * kPendingRows<T>, pending);
        V* const corner = gradient + int64_t{column} / kLanes<T> * height + 2 * first;
        for_each_sum<Size, Vectors>([&](int i, int v) { corner[2 * i + v] += sums[i][v]; });
    }
};

}  // namespace
}  // namespace fastsde::cpu
