// The jump-diffusion step. Compiled once for each instruction set, named by FASTSDE_ISA.
//
// Unlike the engine's tiles, vectors here run along memory, so nothing is copied or transposed.
#include "cpu/jump.h"
#include "cpu/noise.h"

namespace fastsde::cpu {
namespace {

// Draws are made for this many blocks at a time, so that their long chains overlap.
constexpr int kBlocksAtOnce = 16;

// Four vectors of one row, which one Philox counter in each lane serves.
struct Block {
    int64_t row;
    // The counter's group of columns, in the first lane.
    int64_t group;
    // Of the first vector, in elements.
    int64_t offset;
    // Elements from there to the end of the row, or with channels last, of the position.
    int64_t remaining;
};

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

// With channels last, lanes are channels and a block's vectors are four positions.
template <class T>
class Stepper {
    using V = Vector<T>;
    using Draws = V[kBlocksAtOnce][4];

  public:
    explicit Stepper(const JumpStep& step)
        : step_(step),
          channels_last_(step.channels > 1),
          lines_per_row_(channels_last_ ? step.positions / 4 : 1),
          line_length_(channels_last_ ? step.channels : step.positions),
          block_length_(channels_last_ ? kLanes<T> : 4 * kLanes<T>),
          generator_(*step.seed) {}

    void run(int share, int shares) {
        const int64_t per_line = (line_length_ + block_length_ - 1) / block_length_;
        const int64_t total = step_.rows * lines_per_row_ * per_line;
        const int64_t first = total * share / shares;
        int64_t row = first / per_line / lines_per_row_, line = first / per_line % lines_per_row_;
        int64_t start = first % per_line * block_length_;
        for (int64_t left = total * (share + 1) / shares - first; left > 0; left -= count_) {
            count_ = left < kBlocksAtOnce ? static_cast<int>(left) : kBlocksAtOnce;
            for (int i = 0; i < count_; ++i) {
                blocks_[i] = {row, channels_last_ ? start * lines_per_row_ + line : start / 4,
                              (row * step_.positions + 4 * line) * step_.channels + start,
                              line_length_ - start};
                if ((start += block_length_) < line_length_) continue;
                start = 0;
                if (++line == lines_per_row_) line = 0, ++row;
            }
            if (step_.diffuses()) draw<true>(normal_, kBrownianStream);
            if (step_.probability > 0)
                step_.per_sample ? draw_for_samples() : draw<false>(uniform_, kJumpStream);
            step_.backward ? apply<true>() : apply<false>();
        }
    }

  private:
    template <bool Normal>
    FASTSDE_OUTLINE void draw(Draws& draws, uint64_t stream) const {
        const uint64_t step = step_.step, stride = lines_per_row_;
        for (int block = 0; block < count_; ++block) {
            if (Normal || !step_.diffuses()) prefetch(blocks_[block]);
            const uint64_t group = blocks_[block].group, row = blocks_[block].row;
            generator_.template draw<Normal>(draws[block], {group, stride}, {row, 0}, step, stream);
        }
        for (int block = 0; block < count_; ++block) {
            V(&columns)[4] = draws[block];
            if constexpr (Normal) {
                box_muller(columns[0], columns[1]);
                box_muller(columns[2], columns[3]);
            }
            if (!channels_last_) put_in_order(columns);
        }
    }

    // So that memory is busy while the draws are made.
    FASTSDE_INLINE void prefetch(const Block& block) const {
        const int64_t stride = channels_last_ ? step_.channels : kLanes<T>;
        for (const void* array : {step_.state, step_.drift, step_.next}) {
            // As an integer, since the address may be past the array, or the array null.
            const uintptr_t start = reinterpret_cast<uintptr_t>(array) + block.offset * sizeof(T);
            FASTSDE_UNROLL
            for (int i = 0; i < 4; ++i)
                __builtin_prefetch(reinterpret_cast<const void*>(start + i * stride * sizeof(T)));
        }
    }

    // A sample's draw is that of its first column.
    void draw_for_samples() {
        for (int block = 0; block < count_; ++block) {
            if (blocks_[block].row != drawn_row_) {
                drawn_row_ = blocks_[block].row;
                uint64_t words[4] = {0, static_cast<uint64_t>(drawn_row_),
                                     static_cast<uint64_t>(step_.step), kJumpStream};
                philox(words, *step_.seed);
                row_draw_ = static_cast<T>(static_cast<uint32_t>(words[0]) >> 8) * T{0x1p-24};
            }
            for (V& column : uniform_[block]) column = splat<V>(row_draw_);
        }
    }

    template <bool Backward>
    FASTSDE_OUTLINE void apply() const {
        const JumpNumbers<T> numbers = numbers_of<T>(step_);
        T* const state = static_cast<T*>(step_.state);
        T* const drift = static_cast<T*>(step_.drift);
        T* const next = static_cast<T*>(step_.next);
        const int64_t stride = channels_last_ ? step_.channels : kLanes<T>;
        const int64_t used = channels_last_ ? 0 : kLanes<T>;
        const auto one = [&](int block, int i, int count) FASTSDE_INLINE_LAMBDA {
            const int64_t at = blocks_[block].offset + i * stride;
            const auto [of_state, of_drift, offset] =
                numbers.factors(normal_[block][i], uniform_[block][i]);
            if constexpr (Backward) {
                const V cotangent = load(next + at, count);
                if (state) store(state + at, of_state * cotangent, count);
                store(drift + at, of_drift * cotangent, count);
            } else {
                const V change = multiply_add(of_drift, load(drift + at, count), offset);
                store(next + at, multiply_add(of_state, load(state + at, count), change), count);
            }
        };
        for (int block = 0; block < count_; ++block) {
            int64_t remaining = blocks_[block].remaining;
            if (remaining >= block_length_) {
                FASTSDE_UNROLL
                for (int i = 0; i < 4; ++i) one(block, i, kLanes<T>);
                continue;
            }
            for (int i = 0; i < 4 && remaining > 0; ++i, remaining -= used)
                one(block, i, remaining < kLanes<T> ? static_cast<int>(remaining) : kLanes<T>);
        }
    }

    const JumpStep step_;
    const bool channels_last_;
    // A line is a row, or with channels last, four positions. Lengths count along the lanes.
    const int64_t lines_per_row_, line_length_, block_length_;
    const Generator<T> generator_;
    int count_ = 0;
    Block blocks_[kBlocksAtOnce];
    Draws normal_ = {}, uniform_ = {};
    int64_t drawn_row_ = -1;
    T row_draw_ = 0;
};

}  // namespace

#define FASTSDE_PASTE(prefix, name) prefix##name
#define FASTSDE_JUMP_KERNEL(name) FASTSDE_PASTE(jump_, name)

void FASTSDE_JUMP_KERNEL(FASTSDE_ISA)(const JumpStep& step, int share, int shares) {
    if (step.element_size == sizeof(float)) return Stepper<float>(step).run(share, shares);
    Stepper<double>(step).run(share, shares);
}

}  // namespace fastsde::cpu
