// What the engine and the kernels, built once for each instruction set, know of each other.
// Plain data only: see FASTSDE_INLINE.
#pragma once

#include <cstdint>

#include "shared/jump.h"
#include "shared/program.h"

namespace fastsde::cpu {

// How many rows of a weight's gradient may be gathered before they are multiplied out.
constexpr int kPendingRows = 64;

// One thread's share of a gradient that sums over rows. Offsets are elements of its work space.
struct PartialSums {
    // A (height, width) matrix, as panels of `stride` vectors with columns in the lanes for a
    // weight, and as rows of `stride` vectors for a table.
    int64_t total = kNowhere;
    int64_t height = 0, width = 0, stride = 0, vectors = 0;
    // Of the weight, where that leaves fewer lanes empty.
    bool transposed = false;
    // For a weight, the rows whose outer products have yet to be added.
    int64_t left = kNowhere, right = kNowhere;
};

// An array of the program, and the work space set aside for it.
struct Operand {
    Array values;
    int rank;
    int64_t steps, rows, columns;
    // Null if not wanted. Contiguous, but that a weight's rows are `gradient_stride` apart.
    void* gradient;
    int64_t gradient_stride;
    // Offsets in the shared work space: a weight packed as it is, and transposed.
    int64_t packed[2] = {kNowhere, kNowhere};
    PartialSums sums;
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
    // See tile.h. If so, every place and `tape_width` are multiples of the lanes.
    bool columns_in_lanes;
    int64_t steps;
    int64_t first_step;
    const int64_t* output_starts;
    const void* output_weights;
    uint64_t seed;

    void* shared_space;
    // Offsets in each thread's work space. `output` has room for the first state, and
    // `row_scratch` for both sides of any row_matmul.
    int64_t forward_registers, backward_registers, segment_tape, output, row_scratch;
    int64_t steps_between_polls;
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
    void (*pack_weights)(const Task&);
    void (*run_tiles)(const Task&, const Share&);
    void (*add_partial_sums)(const Task&, const void* space);
};

// Does one of `shares` equal parts of the step.
using JumpKernel = void(const JumpStep& step, int share, int shares);

struct InstructionSet {
    const char* name;
    Kernel float32, float64;
    JumpKernel* jump;
    // Does nothing but float32 multiply-adds, and returns how many flops they were.
    double (*spin)(int64_t rounds);
};

}  // namespace fastsde::cpu
