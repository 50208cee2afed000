// One step of the jump block, or its backward pass. csrc/shared/jump.h explains the arguments.

struct JumpStep {
    T *state, *drift, *next;
    const uint64* seed;
    int64 element_size, backward, rows, positions, channels, step, per_sample;
    double additive, multiplicative, by_drift, probability, size, dt_change, dt;
};

// A thread takes the four columns of one counter.
extern "C" __global__ void jump(const __grid_constant__ JumpStep step) {
    const int64 item = int64(blockIdx.x) * blockDim.x + threadIdx.x;
    const int64 quads = (step.positions + 3) / 4 * step.channels, row = item / quads;
    if (row >= step.rows) return;
    // Neighbouring threads take neighbouring channels, which are neighbours in memory.
    const unsigned within = item - row * quads, channels = step.channels;
    const int64 channel = within % channels, position = int64(within / channels) * 4;
    const unsigned quad = (channel * step.positions + position) / 4;

    T normals[4] = {}, uniforms[4] = {};
    if (step.additive || step.multiplicative || step.by_drift)
        draw_quad<true>(normals, *step.seed, quad, row, step.step, kBrownianStream);
    // A sample's draw is that of its first column.
    if (step.probability > 0) {
        draw_quad<false>(uniforms, *step.seed, step.per_sample ? 0 : quad, row, step.step,
                         kJumpStream);
    }

#pragma unroll
    for (int i = 0; i < 4; ++i) {
        if (position + i >= step.positions) break;
        const T normal = normals[i], uniform = step.per_sample ? uniforms[0] : uniforms[i];
        const T jumps = uniform < T(step.probability);
        const T sign = uniform < T(step.probability) / 2 ? -jumps : jumps;
        const T of_state = 1 + T(step.multiplicative) * normal + T(step.size) * sign;
        const T of_drift = T(step.dt) + T(step.dt_change) * jumps + T(step.by_drift) * normal;
        const int64 at = (row * step.positions + position + i) * step.channels + channel;
        if (step.backward) {
            const T cotangent = step.next[at];
            if (step.state) step.state[at] = of_state * cotangent;
            step.drift[at] = of_drift * cotangent;
        } else {
            step.next[at] =
                of_state * step.state[at] + of_drift * step.drift[at] + T(step.additive) * normal;
        }
    }
}
