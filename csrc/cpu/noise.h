// The draws of fastsde/program/philox.py, a vector at a time and for a tile.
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

// One word of the counter, which is first + lane * stride in each lane.
struct Counting {
    uint64_t first, stride;
};

template <class T>
class Generator {
    using Wide = Vector<uint64_t>;
    using Words = Vector<uint32_t, 4 * kLanes<T>>;
    // A wide vector has half as many lanes as one of float32: even and odd ones go apart.
    static constexpr int kParts = sizeof(uint64_t) / sizeof(T);

  public:
    FASTSDE_INLINE explicit Generator(uint64_t seed) {
        FASTSDE_UNROLL
        for (int round = 0; round < kPhiloxRounds; ++round) {
            for (int half = 0; half < 2; ++half)
                keys_[round][half] = splat<Wide>(philox_key(seed, half, round));
        }
    }

    // A group of four columns in each lane: uniform draws, or what box_muller makes normal ones of.
    template <bool Normal>
    FASTSDE_INLINE void draw(Vector<T> (&columns)[4], Counting groups, Counting rows, uint64_t step,
                             uint64_t stream) const {
        Wide parts[kParts][4];
        FASTSDE_UNROLL
        for (int part = 0; part < kParts; ++part) {
            parts[part][0] = lanes_of(groups, part);
            parts[part][1] = lanes_of(rows, part);
            parts[part][2] = splat<Wide>(step);
            parts[part][3] = splat<Wide>(stream);
        }
        FASTSDE_UNROLL
        for (const auto& [low_key, high_key] : keys_) {
            FASTSDE_UNROLL
            for (auto& part : parts) {
                philox_round(part, low_key, high_key,
                             [](Wide x, uint32_t factor)
                                 FASTSDE_INLINE_LAMBDA { return multiply_low_words(x, factor); });
            }
        }
        FASTSDE_UNROLL
        for (int i = 0; i < 4; ++i) {
            Words words;
            if constexpr (kParts == 2) {
                words = reinterpret_cast<Words>(parts[1][i] << 32 | (parts[0][i] & 0xFFFFFFFFu));
            } else {
                words = __builtin_convertvector(parts[0][i], Words);
            }
            columns[i] = to_numbers(Normal && i % 2 == 0 ? words >> 1 | 1 : words >> 8);
            if (!Normal) columns[i] *= T{0x1p-24};
        }
    }

  private:
    static FASTSDE_INLINE Wide lanes_of(Counting counting, int part) {
        return lane_by_lane<Wide>([=](int lane) { return kParts * lane * counting.stride; }) +
               (counting.first + part * counting.stride);
    }

    // Words below 2^31, rounded to float32 whatever T is.
    static FASTSDE_INLINE Vector<T> to_numbers(Words words) {
        const auto integers = reinterpret_cast<Vector<int32_t, 4 * kLanes<T>>>(words);
        return __builtin_convertvector(
            __builtin_convertvector(integers, Vector<float, 4 * kLanes<T>>), Vector<T>);
    }

    // Broadcast once, not in every round of every draw.
    Wide keys_[kPhiloxRounds][2];
};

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
    const Generator<T> generator(counter.seed);
    for (int column = 0; column < width; column += 4) {
        for (int vector = 0; vector < vectors; ++vector) {
            V values[4];
            const uint64_t group = column / 4, row = tile.first_row + vector * kLanes<T>;
            generator.template draw<Normal>(values, {group, 0}, {row, 1}, counter.step,
                                            counter.stream);
            FASTSDE_UNROLL
            for (int i = 0; i < 4; ++i) {
                if (column + i < width) {
                    target[(column + i) * vectors + vector] = values[i];
                } else if (column + i == width) {
                    partners[vector] = values[i];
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
