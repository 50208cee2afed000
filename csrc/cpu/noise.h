// The draws of fastsde/program/philox.py, a vector at a time and for a tile.
#pragma once

#include "cpu/lookahead.h"
#include "cpu/tile.h"
#include "cpu/vector_math.h"
#include "shared/philox.h"

namespace fastsde::cpu {
namespace {

// One word of the counter for each lane of a Vector<T>.
template <class T>
struct Counters {
    using Wide = Vector<uint64_t>;
    // A wide vector has half as many lanes as one of float32: even and odd ones go apart.
    static constexpr int kParts = sizeof(uint64_t) / sizeof(T);

    Wide parts[kParts];

    template <class Function>
    static FASTSDE_INLINE Counters of(Function of_lane) {
        Counters result;
        FASTSDE_UNROLL
        for (int part = 0; part < kParts; ++part)
            result.parts[part] =
                lane_by_lane<Wide>([=](int i) { return of_lane(kParts * i + part); });
        return result;
    }

    static FASTSDE_INLINE Counters counting(uint64_t first, uint64_t stride) {
        Counters result = of([=](int lane) { return lane * stride; });
        for (Wide& part : result.parts) part += first;
        return result;
    }
};

template <class T>
class Generator {
    using Wide = Vector<uint64_t>;
    using Words = Vector<uint32_t, 4 * kLanes<T>>;
    static constexpr int kParts = Counters<T>::kParts;

  public:
    FASTSDE_INLINE explicit Generator(uint64_t seed) {
        FASTSDE_UNROLL
        for (int round = 0; round < kPhiloxRounds; ++round) {
            for (int half = 0; half < 2; ++half)
                keys_[round][half] = splat<Wide>(philox_key(seed, half, round));
        }
    }

    // A group of four columns in each lane: uniform draws, or what box_muller makes normal ones of.
    FASTSDE_INLINE void draw(Vector<T> (&columns)[4], bool normal, const Counters<T>& groups,
                             const Counters<T>& rows, uint64_t step, uint64_t stream) const {
        Wide parts[kParts][4];
        FASTSDE_UNROLL
        for (int part = 0; part < kParts; ++part) {
            parts[part][0] = groups.parts[part];
            parts[part][1] = rows.parts[part];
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
            columns[i] = to_numbers(normal && i % 2 == 0 ? words >> 1 | 1 : words >> 8);
            if (!normal) columns[i] *= T{0x1p-24};
        }
    }

  private:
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

template <int Lanes, int Half>
struct Interleave {
    static constexpr unsigned of(int lane) {
        return Half * Lanes / 2 + lane / 2 + lane % 2 * Lanes;
    }
};

// From a column of each group in each vector, to columns in order.
template <class V>
FASTSDE_INLINE void put_in_order(V (&columns)[4]) {
    constexpr int kSize = kLanes<Lane<V>>;
    constexpr std::make_integer_sequence<int, kSize> lanes;
    FASTSDE_UNROLL
    for (int round = 0; round < 2; ++round) {
        const V a = columns[0], b = columns[1], c = columns[2], d = columns[3];
        columns[0] = shuffle<Interleave<kSize, 0>>(a, c, lanes);
        columns[1] = shuffle<Interleave<kSize, 1>>(a, c, lanes);
        columns[2] = shuffle<Interleave<kSize, 0>>(b, d, lanes);
        columns[3] = shuffle<Interleave<kSize, 1>>(b, d, lanes);
    }
}

// Draws are made for this many vectors of counters at a time, and in passes: one long chain from
// counter to normal would leave the processor waiting.
constexpr int kBlocksAtOnce = 16;

template <class V>
FASTSDE_OUTLINE void make_normal(V (*blocks)[4], int count, bool needs_all = true) {
    for (int block = 0; block < count; ++block) {
        box_muller(blocks[block][0], blocks[block][1]);
        if (needs_all) box_muller(blocks[block][2], blocks[block][3]);
    }
}

// Walks a value's vectors in order, and gives each lane a group of four columns of one row.
template <class T>
class GroupCounter {
    using Wide = Vector<uint64_t>;

  public:
    FASTSDE_INLINE explicit GroupCounter(Tile tile) {
        const unsigned depth = tile.depth;
        if (tile.columns_in_lanes) {
            // Four vectors at a time, whose groups are in neighbouring lanes.
            constexpr int kGroups = (kLanes<T> + 3) / 4;
            uint64_t panel[5] = {}, row[5] = {};
            for (int i = 1; i < 5; ++i) {
                const bool wraps = row[i - 1] + 1 == depth;
                panel[i] = panel[i - 1] + wraps, row[i] = wraps ? 0 : row[i - 1] + 1;
            }
            groups = Counters<T>::of(
                [&](int lane) { return panel[lane / kGroups] * kGroups + lane % kGroups; });
            rows = Counters<T>::of([&](int lane) { return row[lane / kGroups]; });
            group_step_ = panel[4] * kGroups, row_step_ = row[4];
            carry_ = kGroups, height_ = depth;
        } else {
            groups = Counters<T>::counting(0, 0), rows = Counters<T>::counting(0, 1);
            group_step_ = 0, row_step_ = kLanes<T>;
            carry_ = 1, height_ = depth * kLanes<T>;
        }
        for (Wide& part : rows.parts) part += static_cast<uint64_t>(tile.first_row);
        last_row_ = tile.first_row + height_ - 1;
    }

    FASTSDE_INLINE void advance() {
        FASTSDE_UNROLL
        for (int part = 0; part < Counters<T>::kParts; ++part) {
            const Wide row = rows.parts[part] + row_step_;
            // All ones past the last row. Not a comparison, which SSE2 lacks for 64 bits.
            const Wide wraps = -((last_row_ - row) >> 63);
            rows.parts[part] = row - (wraps & height_);
            groups.parts[part] += group_step_ + (wraps & carry_);
        }
    }

    Counters<T> groups, rows;

  private:
    uint64_t group_step_, row_step_, carry_, height_, last_row_;
};

// A tile's draws.
template <class T>
class Noise {
    using V = Vector<T>;

  public:
    FASTSDE_OUTLINE Noise(Tile tile, uint64_t seed) : tile_(tile), generator_(seed), start_(tile) {}

    FASTSDE_OUTLINE void draw(V* target, int width, bool normal, uint64_t step, uint64_t stream,
                              Lookahead& lookahead) const {
        const int64_t depth = tile_.depth, size = panels_of<T>(tile_, width) * depth;
        const int64_t total = tile_.columns_in_lanes ? (size + 3) / 4 : (width + 3) / 4 * depth;
        GroupCounter<T> lanes = start_;
        V blocks[kBlocksAtOnce][4];
        for (int64_t first = 0; first < total; first += kBlocksAtOnce) {
            const int count = total - first < kBlocksAtOnce ? total - first : kBlocksAtOnce;
            for (int block = 0; block < count; ++block, lanes.advance()) {
                lookahead.fetch();
                generator_.draw(blocks[block], normal, lanes.groups, lanes.rows, step, stream);
            }
            if (normal) make_normal(blocks, count, tile_.columns_in_lanes || width > 2);
            for (int block = 0; block < count; ++block)
                put(target, size, first + block, blocks[block]);
        }
    }

  private:
    FASTSDE_INLINE void put(V* target, int64_t size, int64_t block, const V (&drawn)[4]) const {
        V columns[4] = {drawn[0], drawn[1], drawn[2], drawn[3]};
        int64_t at = 4 * block, stride = 1;
        if (tile_.columns_in_lanes) {
            put_in_order(columns);
        } else {
            stride = tile_.depth, at -= 3 * (static_cast<uint32_t>(block) % tile_.depth);
        }
        FASTSDE_UNROLL
        for (int i = 0; i < 4; ++i, at += stride) {
            if (at < size) target[at] = columns[i];
        }
    }

    const Tile tile_;
    const Generator<T> generator_;
    const GroupCounter<T> start_;
};

}  // namespace
}  // namespace fastsde::cpu
