// A launch's arguments. fastsde/backends/cuda.py writes them.

// With this many steps or knots. Contiguous, except that a weight's rows may lie further apart.
struct Gradient {
    T* data;
    int64 steps, row;
};

struct Task {
    // Step s yields the outputs output_starts[s] <= o < output_starts[s + 1]. Each has two weights,
    // for the states before and after that step.
    const int64* output_starts;
    const T* output_weights;
    const uint64* seed;
    // What forward leaves for backward: the tape, or the states at the start of each segment.
    T* memory;
    // Weights that fit neither registers nor shared memory.
    Quad* streamed;
    // Backward's work space: for each block, its sums, its sheet and its replayed tape.
    T* scratch;
    int64 scratch_stride, sheet_offset, tape_offset;
    int batch, rows_per_block, steps, outputs, segment;
    // The noise counter of step 0.
    unsigned first_step;
    // The steps of a backward launch, and the blocks that it has.
    int start, stop, blocks;
    float one;
    // In backward these three hold cotangents, and `trajectory` and `states` may have no data.
    Array trajectory, states[kStates], results[kStates];
    Array arrays[kArrays];
    Gradient gradients[kGradients];

    INLINE Array memory_from(int64 row) const {
        return {memory + row * kMemoryWidth, int64(batch) * kMemoryWidth, kMemoryWidth};
    }
};
