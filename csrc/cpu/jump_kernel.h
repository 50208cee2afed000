// The jump-diffusion step. Unlike the engine's tiles, vectors here run along memory.
#pragma once

#include "cpu/noise.h"
#include "shared/jump.h"

namespace fastsde::cpu {
namespace {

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

// A sample's draw is that of its first column.
template <class T>
T draw_for_sample(const JumpStep& step, uint64_t row) {
    uint64_t words[4] = {0, row, static_cast<uint64_t>(step.step), kJumpStream};
    philox(words, *step.seed);
    return static_cast<T>(static_cast<uint32_t>(words[0]) >> 8) * T{0x1p-24};
}

// With so little to compute, results too large to stay in a core's cache go straight to memory.
constexpr int64_t kStreamedBytes = 4 << 20;

// Steps `count` elements from `at` on.
template <bool Streams = false, class V>
FASTSDE_INLINE void step_vector(const JumpStep& step, bool backward, const JumpFactors<V>& factors,
                                int64_t at, int count) {
    using T = Lane<V>;
    T* const state = static_cast<T*>(step.state);
    T* const drift = static_cast<T*>(step.drift);
    T* const next = static_cast<T*>(step.next);
    const auto put = [=](T* array, V values) FASTSDE_INLINE_LAMBDA {
        Streams ? stream(array + at, values) : store(array + at, values, count);
    };
    if (backward) {
        const V cotangent = load(next + at, count);
        if (state) put(state, factors.of_state * cotangent);
        put(drift, factors.of_drift * cotangent);
    } else {
        const V change = multiply_add(factors.of_drift, load(drift + at, count), factors.offset);
        put(next, multiply_add(factors.of_state, load(state + at, count), change));
    }
}

// With no draw but one for each sample, the factors hold for a whole row, in any order of storage.
template <class T>
void step_samples(const JumpStep step, int share, int shares) {
    using V = Vector<T>;
    const int64_t length = step.positions * step.channels, total = step.rows * length;
    const int64_t end = total * (share + 1) / shares;
    const auto address = [](const void* array) { return reinterpret_cast<uintptr_t>(array); };
    const uintptr_t results =
        step.backward ? address(step.state) | address(step.drift) : address(step.next);
    const bool streams =
        total >= kStreamedBytes / int64_t{sizeof(T)} && results % kVectorBytes == 0;
    for (int64_t at = total * share / shares; at < end;) {
        const int64_t row = at / length, stop = (row + 1) * length < end ? (row + 1) * length : end;
        const auto factors =
            numbers_of<T>(step).factors(V{}, splat<V>(draw_for_sample<T>(step, row)));
        while (at < stop) {
            for (; streams && at % kLanes<T> == 0 && at + kLanes<T> <= stop; at += kLanes<T>)
                step_vector<true>(step, step.backward, factors, at, kLanes<T>);
            const int64_t to_boundary = kLanes<T> - at % kLanes<T>;
            const int count = static_cast<int>(stop - at < to_boundary ? stop - at : to_boundary);
            step_vector(step, step.backward, factors, at, count);
            at += count;
        }
    }
    finish_streaming();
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
            generator_.draw(draws[block], Normal, Counters<T>::counting(group, stride),
                            Counters<T>::counting(row, 0), step, stream);
        }
        if (Normal) make_normal(draws, count_);
        for (int block = 0; block < count_ && !channels_last_; ++block) put_in_order(draws[block]);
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

    void draw_for_samples() {
        for (int block = 0; block < count_; ++block) {
            if (blocks_[block].row != drawn_row_) {
                drawn_row_ = blocks_[block].row;
                row_draw_ = draw_for_sample<T>(step_, drawn_row_);
            }
            for (V& column : uniform_[block]) column = splat<V>(row_draw_);
        }
    }

    template <bool Backward>
    FASTSDE_OUTLINE void apply() const {
        const JumpNumbers<T> numbers = numbers_of<T>(step_);
        const JumpStep step = step_;
        const int64_t stride = channels_last_ ? step_.channels : kLanes<T>;
        const int64_t used = channels_last_ ? 0 : kLanes<T>;
        const auto one = [&](int block, int i, int count) FASTSDE_INLINE_LAMBDA {
            step_vector(step, Backward, numbers.factors(normal_[block][i], uniform_[block][i]),
                        blocks_[block].offset + i * stride, count);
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

template <class T>
void jump_in(const JumpStep& step, int share, int shares) {
    if (step.per_sample && !step.diffuses()) return step_samples<T>(step, share, shares);
    Stepper<T>(step).run(share, shares);
}

void jump(const JumpStep& step, int share, int shares) {
    (step.element_size == sizeof(float) ? jump_in<float> : jump_in<double>)(step, share, shares);
}

}  // namespace
}  // namespace fastsde::cpu
