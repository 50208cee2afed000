// A jump-diffusion step around a given drift: fastsde/jump/step.py, as the kernels compute it.
//
// The step is linear, next = of_state * state + of_drift * drift + offset, with factors that depend
// on the draws alone. So its backward pass draws them again and needs nothing from forward.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string_view>

#include "shared/portability.h"

namespace fastsde {

constexpr uint64_t kBrownianStream = 0, kJumpStream = 1;

// Written by fastsde/program/jump_step.py.
struct JumpStep {
    // Forward reads the first two and writes `next`. Backward reads the cotangent of `next` and
    // writes the other two, leaving out a null `state`.
    void *state, *drift, *next;
    const uint64_t* seed;
    int64_t element_size, backward;
    // Each row is stored as (positions, channels), and its noise is counted as (channels,
    // positions). Either there is one channel, or positions come in fours.
    int64_t rows, positions, channels;
    int64_t step, per_sample;
    // What multiplies a standard normal draw, in the offset and in each factor.
    double additive, multiplicative, by_drift;
    // Of a jump: its probability, its size as a share of the state, and what it adds to `dt`.
    double probability, size, dt_change;
    double dt;

    FASTSDE_INLINE bool diffuses() const {
        return additive != 0 || multiplicative != 0 || by_drift != 0;
    }

    static JumpStep unpack(std::string_view bytes) {
        JumpStep step;
        if (bytes.size() != sizeof step) {
            throw std::invalid_argument("The engine is from another version. Reinstall fastsde.");
        }
        std::memcpy(&step, bytes.data(), sizeof step);
        return step;
    }
};

// V is T or a vector of them.
template <class V>
struct JumpFactors {
    V of_state, of_drift, offset;
};

template <class T>
struct JumpNumbers {
    T additive, multiplicative, by_drift, probability, size, dt_change, dt;

    template <class V>
    FASTSDE_INLINE JumpFactors<V> factors(V normal, V uniform) const {
        const V jumps = uniform < probability ? V{} + 1 : V{};
        const V sign = uniform < probability / 2 ? -jumps : jumps;
        return {1 + multiplicative * normal + size * sign,
                dt + dt_change * jumps + by_drift * normal, additive * normal};
    }
};

template <class T>
FASTSDE_INLINE JumpNumbers<T> numbers_of(const JumpStep& step) {
    return {T(step.additive), T(step.multiplicative), T(step.by_drift), T(step.probability),
            T(step.size),     T(step.dt_change),      T(step.dt)};
}

}  // namespace fastsde
