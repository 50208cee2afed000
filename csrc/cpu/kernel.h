// What the engine and the kernels, built once for each instruction set, know of each other.
// Plain data only: see FASTSDE_INLINE.
#pragma once

#include <cstdint>

#include "shared/program.h"

namespace fastsde::cpu {

// An array of the program, and the work space set aside for it. Offsets are in elements.
struct Operand {
    Array values;
    int64_t steps, rows, columns;
    // Contiguous, or null if not wanted.
    void* gradient;

    // In the shared work space: a weight packed for matmul, by its `transposed` flag.
    int64_t packed[2];
    // In each thread's work space: its share of a gradient that sums over rows.
    int64_t partial_sum;
    // Its columns, with padding.
    int64_t partial_stride;
    // For a weight, the rows whose outer products have yet to be added to partial_sum.
    int64_t pending_left, pending_right;
};

struct Task {
    // Forward: `forward` alone. Backward: `backward`, and as `forward` the replay, if there is one.
    const Code* forward;
    const Code* backward;
    Operand* operands;
    int32_t operand_count;

    void* const* states;
    Array trajectory;
    // Tile by tile: the tape if there is no replay, else checkpoints. Null if there is no backward.
    void* memory;
    bool keeps_tape;
    int64_t tape_width;
    int64_t segment;

    int64_t batch;
    int64_t tile_rows;
    int64_t steps;
    int64_t first_step;
    const int64_t* output_starts;
    const void* output_weights;
    uint64_t seed;

    void* shared_space;
    // Offsets in each thread's work space.
    int64_t forward_registers, backward_registers, segment_tape;
};

// One thread's part of a task.
struct Share {
    int64_t first_tile, end_tile;
    void* space;
    // For each operand, how many rows are pending.
    int32_t* pending;
    bool (*should_stop)(void* context);
    void* context;
};

struct Kernel {
    int element_size;
    int lanes;
    // How many rows of a weight's gradient are gathered before they are multiplied out.
    int pending_rows;
    void (*pack_weights)(const Task&);
    void (*run_tiles)(const Task&, const Share&);
    void (*add_partial_sums)(const Task&, const void* space);
};

struct InstructionSet {
    const char* name;
    Kernel float32, float64;
};

}  // namespace fastsde::cpu
