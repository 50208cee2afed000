// The draws of fastsde/program/philox.py, for a tile.
#pragma once

#include "cpu/tile.h"
#include "cpu/vector_math.h"
#include "shared/philox.h"

namespace fastsde::cpu {
namespace {

struct NoiseCounter {
    uint64_t seed;
    uint64_t step;
    uint64_t stream;
};

template <class T>
using Words = Vector<uint32_t, 4 * kLanes<T>>;

// The four words of one group of columns, for a vector of rows.
template <class T>
FASTSDE_INLINE void random_words(Words<T> (&result)[4], NoiseCounter counter, uint64_t group,
                                 uint64_t row) {
    using Wide = Vector<uint64_t>;
    const auto generate = [&](Wide(&words)[4], Wide rows) FASTSDE_INLINE_LAMBDA {
        words[0] = splat<Wide>(group);
        words[1] = rows;
        words[2] = splat<Wide>(counter.step);
        words[3] = splat<Wide>(counter.stream);
        philox(words, counter.seed, [](Wide x, uint32_t factor) FASTSDE_INLINE_LAMBDA {
            return multiply_low_words(x, factor);
        });
    };
    const Wide lanes = lane_by_lane<Wide>([](int lane) { return static_cast<uint64_t>(lane); });
    Wide even[4], odd[4];
    if constexpr (sizeof(T) == 4) {
        generate(even, row + 2 * lanes);
        generate(odd, row + 2 * lanes + 1);
        FASTSDE_UNROLL
        for (int i = 0; i < 4; ++i)
            result[i] = reinterpret_cast<Words<T>>((even[i] & 0xFFFFFFFFu) | (odd[i] << 32));
    } else {
        generate(even, row + lanes);
        FASTSDE_UNROLL
        for (int i = 0; i < 4; ++i) result[i] = __builtin_convertvector(even[i], Words<T>);
    }
}

// Words below 2^31, rounded to float32 whatever T is.
template <class T>
FASTSDE_INLINE Vector<T> to_numbers(Words<T> words) {
    const auto integers = reinterpret_cast<Vector<int32_t, 4 * kLanes<T>>>(words);
    return __builtin_convertvector(__builtin_convertvector(integers, Vector<float, 4 * kLanes<T>>),
                                   Vector<T>);
}

// Turns a pair of whole numbers, of 31 and of 24 bits, into two normal draws.
template <class V>
FASTSDE_INLINE void box_muller(V& first, V& second) {
    const V radius = math::sqrt(-2 * math::log_of_normal(first, math::number<V>(31)));
    const V quarter_turns = second * math::number<V>(0x1p-22);
    const V rounded = quarter_turns + math::kRounder<V>;
    V sine, cosine;
    math::sin_and_cos(
        (quarter_turns - (rounded - math::kRounder<V>)) * math::number<V>(1.57079632679489662),
        rounded, sine, cosine);
    first = radius * cosine;
    second = radius * sine;
}

// In two passes: one long chain from counter to normal would leave the processor waiting.
template <class T, bool Normal>
FASTSDE_OUTLINE void draw(Tile tile, Vector<T>* target, int width, NoiseCounter counter) {
    using V = Vector<T>;
    const int vectors = tile.vectors;
    // An odd width leaves its last column's partner with no place in the tile.
    V partners[2] = {};
    for (int column = 0; column < width; column += 4) {
        for (int vector = 0; vector < vectors; ++vector) {
            Words<T> words[4];
            random_words<T>(words, counter, column / 4, tile.first_row + vector * kLanes<T>);
            FASTSDE_UNROLL
            for (int i = 0; i < 4; ++i) {
                V value = to_numbers<T>(Normal && i % 2 == 0 ? (words[i] >> 1) | 1 : words[i] >> 8);
                if (!Normal) value *= math::number<V>(0x1p-24);
                if (column + i < width) {
                    target[(column + i) * vectors + vector] = value;
                } else if (column + i == width) {
                    partners[vector] = value;
                }
            }
        }
    }
    if (!Normal) return;
    for (int column = 0; column < width; column += 2) {
        V* first = target + column * vectors;
        V* second = column + 1 < width ? first + vectors : partners;
        for (int vector = 0; vector < vectors; ++vector) box_muller(first[vector], second[vector]);
    }
}

}  // namespace
}  // namespace fastsde::cpu
