// The jump-diffusion step. A thread takes the four columns of one Philox counter.
#pragma once

#include "cuda/sources.cuh"
#include "shared/jump.h"

namespace fastsde::cuda {

constexpr int kJumpThreads = 256;

FASTSDE_INLINE int64_t quads_per_row(const JumpStep& step) {
    return (step.positions + 3) / 4 * step.channels;
}

template <class T>
__global__ void jump(const JumpStep step) {
    const int64_t item = int64_t{blockIdx.x} * kJumpThreads + threadIdx.x;
    const int64_t row = item / quads_per_row(step);
    if (row >= step.rows) return;
    // Neighbouring threads take neighbouring channels, which are neighbours in memory.
    const uint32_t within = static_cast<uint32_t>(item - row * quads_per_row(step));
    const uint32_t channels = static_cast<uint32_t>(step.channels);
    const int64_t channel = within % channels, position = int64_t{within / channels} * 4;
    const uint64_t quad = (channel * step.positions + position) / 4;

    T normals[4] = {}, uniforms[4] = {};
    if (step.diffuses())
        draw_quad(normals, true, *step.seed, quad, row, step.step, kBrownianStream);
    if (step.probability > 0) {
        // A sample's draw is that of its first column.
        draw_quad(uniforms, false, *step.seed, step.per_sample ? 0 : quad, row, step.step,
                  kJumpStream);
    }

    const JumpNumbers<T> numbers = numbers_of<T>(step);
    T* const __restrict__ state = static_cast<T*>(step.state);
    T* const __restrict__ drift = static_cast<T*>(step.drift);
    T* const __restrict__ next = static_cast<T*>(step.next);
    FASTSDE_UNROLLED(i, 4) {
        if (position + i >= step.positions) break;
        const int64_t at = (row * step.positions + position + i) * step.channels + channel;
        const JumpFactors<T> factors =
            numbers.factors(normals[i], step.per_sample ? uniforms[0] : uniforms[i]);
        if (step.backward) {
            if (state) state[at] = factors.of_state * next[at];
            drift[at] = factors.of_drift * next[at];
        } else {
            next[at] = factors.of_state * state[at] + factors.of_drift * drift[at] + factors.offset;
        }
    }
}

}  // namespace fastsde::cuda
