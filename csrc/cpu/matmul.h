// Register-blocked products: a tile with a weight, and the outer products of a weight's gradient.
#pragma once

#include "cpu/kernel.h"
#include "cpu/lookahead.h"
#include "cpu/tile.h"

namespace fastsde::cpu {
namespace {

// Calls visit(first, size) for blocks of nearly equal size: a small last block would stall.
template <int Largest, class Visit>
FASTSDE_INLINE void for_blocks(int total, Visit visit) {
    const int count = (total + Largest - 1) / Largest;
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

template <int Size, int Vectors, class Visit>
FASTSDE_INLINE void for_each_sum(Visit visit) {
    FASTSDE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
        FASTSDE_UNROLL
        for (int i = 0; i < Size; ++i) visit(i, v);
    }
}

// sums[i][v] += scalars[i * Apart] * vectors[v * apart]
template <int Apart, class V, int Size, int Vectors>
FASTSDE_INLINE void accumulate(V (&sums)[Size][Vectors], const Lane<V>* scalars, const V* vectors,
                               int64_t apart) {
    V loaded[Vectors];
    FASTSDE_UNROLL
    for (int v = 0; v < Vectors; ++v) loaded[v] = vectors[v * apart];
    FASTSDE_UNROLL
    for (int i = 0; i < Size; ++i) {
        const V scalar = splat<V>(scalars[i * Apart]);
        FASTSDE_UNROLL
        for (int v = 0; v < Vectors; ++v)
            sums[i][v] = in_register(multiply_add(scalar, loaded[v], sums[i][v]));
    }
}

// Lays a matrix, or its transpose, out as one tile with columns in the lanes.
template <class T>
void pack(Vector<T>* panels, const T* matrix, int rows, int columns, int64_t stride,
          bool transposed) {
    if (!transposed) return load_rows(Tile{0, rows, rows, true}, panels, columns, matrix, stride);
    for (int row = 0; row < rows; row += kLanes<T>, panels += columns) {
        const Tile tile{0, smaller(kLanes<T>, rows - row), 1, false};
        load_rows(tile, panels, columns, matrix + row * stride, stride);
    }
}

// result[i, v] = epilogue(addend[i, v] + the sum over k of scalars[i, k] * vectors[k, v])
//
// With columns in the lanes, `scalars` is the tile and `vectors` the weight; with rows in the lanes
// it is the other way round. Either way a sum runs through k in order, so both round alike.
template <class T>
struct Product {
    // Panels of `height` vectors, with k in the lanes.
    const Vector<T>* scalars;
    int height, inputs;
    const Vector<T>* vectors;
    int count;
    int64_t k_stride, v_stride;
    // These three share their strides. The last two may be null.
    Vector<T>* result;
    const Vector<T>* addend;
    const Vector<T>* relu_output;
    int64_t result_i_stride, result_v_stride;
    Epilogue epilogue;
};

template <class T, int Size, int Vectors>
FASTSDE_OUTLINE void multiply_block(const Product<T>& product, int first_i, int first_v,
                                    Lookahead& lookahead) {
    using V = Vector<T>;
    const int64_t i_stride = product.result_i_stride, v_stride = product.result_v_stride;
    const int64_t corner = first_i * i_stride + first_v * v_stride;
    V sums[Size][Vectors];
    // Walks a pointer: a table of all the offsets would not fit the registers.
    const auto each = [&](auto* start, auto visit) FASTSDE_INLINE_LAMBDA {
        FASTSDE_UNROLL
        for (int i = 0; i < Size; ++i) {
            FASTSDE_UNROLL
            for (int v = 0; v < Vectors; ++v) visit(sums[i][v], start[v * v_stride]);
            if (i + 1 < Size) start = opaque(start + i_stride);
        }
    };
    for_each_sum<Size, Vectors>([&](int i, int v) { sums[i][v] = V{}; });
    if (product.addend) each(product.addend + corner, [](V& sum, const V& x) { sum = x; });

    const V* panel = product.scalars + first_i;
    const int64_t k_stride = product.k_stride, apart = product.v_stride;
    const V* vectors = product.vectors + first_v * apart;
    constexpr int kBetweenFetches = kVectorBytes == 64 ? 16 : 32;
    // Narrow vectors make short loops. Only the large blocks are worth the code.
    constexpr bool kUnrolls = kVectorBytes < 64 && 2 * Size * Vectors >= kVectorRegisters;
    const int inputs = product.inputs;
    for (int k = 0; k < inputs; k += kLanes<T>, panel += product.height) {
        if (k % kBetweenFetches == 0) lookahead.fetch();
        const T* scalars = reinterpret_cast<const T*>(panel);
        if (kUnrolls && k + kLanes<T> <= inputs) {
            FASTSDE_UNROLL
            for (int lane = 0; lane < kLanes<T>; ++lane, vectors = opaque(vectors + k_stride))
                accumulate<kLanes<T>>(sums, scalars + lane, vectors, apart);
            continue;
        }
        const T* const end = opaque(scalars + smaller(inputs - k, kLanes<T>));
        do {
            accumulate<kLanes<T>>(sums, scalars, vectors, apart);
            vectors = opaque(vectors + k_stride);
        } while (++scalars < end);
    }

    if (product.epilogue == Epilogue::relu) {
        for_each_sum<Size, Vectors>([&](int i, int v) { sums[i][v] = relu(sums[i][v]); });
    } else if (product.epilogue == Epilogue::relu_slope) {
        each(product.relu_output + corner, [](V& sum, const V& y) { sum = y <= 0 ? V{} : sum; });
    }
    each(product.result + corner, [](V& sum, V& target) { target = sum; });
}

// The vectors of a block stay in the nearest cache while the scalars pass by.
template <class T, int Largest, int Vectors>
FASTSDE_INLINE void multiply_vectors(const Product<T>& product, int& first_v,
                                     Lookahead& lookahead) {
    for (; first_v + Vectors <= product.count; first_v += Vectors) {
        // Two blocks of two do better than three and one.
        if (Vectors == 3 && product.count - first_v == 4) return;
        for_blocks<Largest>(product.height, [&](int first, int size) {
            with_constant<Largest>(size, [&](auto constant) {
                multiply_block<T, constant, Vectors>(product, first, first_v, lookahead);
            });
        });
    }
}

template <class T>
FASTSDE_OUTLINE void multiply(const Product<T>& product, Lookahead& lookahead) {
    int first_v = 0;
    // The sums of a block fill the registers, but for its vectors and one scalar. The widest blocks
    // load the fewest scalars, and have enough sums for one row not to wait on itself.
    constexpr int kWidest = kVectorRegisters == 32 ? 4 : 3;
    multiply_vectors<T, kSumRegisters / kWidest, kWidest>(product, first_v, lookahead);
    multiply_vectors<T, kSumRegisters / 2, 2>(product, first_v, lookahead);
    multiply_vectors<T, 8, 1>(product, first_v, lookahead);
}

// gradient += the sum over rows of outer(left, right)
template <class T>
class OuterProducts {
    using V = Vector<T>;
    // A block's scalars are neighbouring lanes of one vector.
    static constexpr int kSize =
        kLanes<T> < kVectorRegisters / 4 ? kLanes<T> : kVectorRegisters / 4;
    static constexpr int kWidest = kSumRegisters < 12 ? 2 : 3;

  public:
    OuterProducts(const Operand& weight, const Share& share, int32_t& pending)
        : sums_(weight.sums), space_(static_cast<T*>(share.space)), pending_(pending) {}

    // Few rows wait for those of later steps, so that the gradient is read and written less often.
    void add(Tile tile, const V* left, const V* right, Lookahead& lookahead) const {
        if (sums_.transposed) {
            const V* const other = left;
            left = right, right = other;
        }
        if (tile.columns_in_lanes && tile.rows >= kPendingRows / 4)
            return multiply_out(left, right, tile.depth, tile.rows, lookahead);
        if (pending_ + tile.rows > kPendingRows) flush(lookahead);
        copy_to_panels<T>(tile, left, sums_.height, at(sums_.left) + pending_, kPendingRows);
        copy_to_panels<T>(tile, right, sums_.width, at(sums_.right) + pending_, kPendingRows);
        pending_ += tile.rows;
    }

    void flush(Lookahead& lookahead) const {
        multiply_out(at(sums_.left), at(sums_.right), kPendingRows, pending_, lookahead);
        pending_ = 0;
    }

  private:
    V* at(int64_t offset) const { return reinterpret_cast<V*>(space_ + offset); }

    FASTSDE_OUTLINE void multiply_out(const V* left, const V* right, int64_t depth, int rows,
                                      Lookahead& lookahead) const {
        for_blocks<kWidest>(vectors_for<T>(sums_.width), [&](int first, int size) {
            with_constant<kWidest>(size, [&](auto constant) {
                multiply_strip<constant>(at(sums_.total) + first * sums_.stride, left,
                                         right + first * depth, depth, rows, lookahead);
            });
        });
    }

    template <int Vectors>
    FASTSDE_OUTLINE void multiply_strip(V* total, const V* left, const V* right, int64_t depth,
                                        int rows, Lookahead& lookahead) const {
        const int64_t stride = sums_.stride;
        const unsigned height = sums_.height;
        // A smaller gradient stays in the core's cache from step to step.
        const bool is_far = sums_.vectors * kVectorBytes > (128 << 10);
        for (unsigned first = 0; first < height; first += kSize, total += kSize) {
            lookahead.fetch();
            for (int v = 0; is_far && v < Vectors; ++v)
                fetch_now(total + v * stride, kSize * kVectorBytes);
            V sums[kSize][Vectors];
            for_each_sum<kSize, Vectors>([&](int i, int v) { sums[i][v] = V{}; });
            const T* scalars =
                reinterpret_cast<const T*>(left + first / kLanes<T> * depth) + first % kLanes<T>;
            _Pragma("GCC unroll 4") for (int64_t row = 0; row < rows; ++row)
                accumulate<1>(sums, scalars + row * kLanes<T>, right + row, depth);
            for_each_sum<kSize, Vectors>(
                [&](int i, int v) { total[v * stride + i] += sums[i][v]; });
        }
    }

    const PartialSums& sums_;
    T* const space_;
    int32_t& pending_;
};

}  // namespace
}  // namespace fastsde::cpu
