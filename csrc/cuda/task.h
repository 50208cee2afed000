// One launch, as fastsde/backends/cuda_lowering.py and cuda.py describe it.
#pragma once

#include <cstdint>

#include "shared/program.h"

namespace fastsde::cuda {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 512;

// An Instruction with everything looked up, so that running it waits for no other table.
//   op                  array              detail
//   constant                               the two halves of a double
//   load                what it reads      first column
//   save                what it writes     first column, whether it is a checkpoint
//   lookup              index, basis, ...  terms
//   normal, uniform                        stream
//   matmul                                 x's width, the weight's offset in `image`, Epilogue
//   regroup                                its offset in `tables`
//   emit, collect       the trajectory     side (collect), whose argument may be kNowhere
struct alignas(16) Command {
    Op op;
    // Whether the threads that share a row must meet first.
    int32_t barrier;
    int32_t width;
    int32_t result;
    int32_t args[3];
    // Bit i is set if argument i has one column, which serves them all.
    int32_t broadcast;
    int32_t array;
    int32_t detail[3];
};

// Sixteen bytes: the widest load there is.
template <class T>
struct alignas(16) Pack {
    static constexpr int kSize = 16 / sizeof(T);
    T items[kSize];
};

// A weight is stored as packs[input / kSize][output], with zeros after its last input. So
// neighbouring threads, which compute neighbouring outputs, read neighbouring packs.
struct Weight {
    int32_t array;
    int32_t transposed;
    int32_t inputs;
    int32_t outputs;
    int32_t offset;
};

struct Task {
    // The Weights, then each regroup's offsets and sources.
    const int32_t* tables;
    // The Commands, the Arrays and the packed weights. A block copies the first `resident_bytes`
    // to shared memory, and streams the remaining weights.
    char* image;
    int32_t arrays_offset;
    int32_t resident_bytes;
    int32_t weight_count;

    // The commands before `loop` run once at the start, and those from `epilogue` once at the
    // end. Those from `feed` are the feeders'.
    int32_t loop;
    int32_t epilogue;
    int32_t feed;
    int32_t command_count;

    // A row of shared memory is its registers and then two inboxes.
    int32_t register_columns;
    int32_t inbox_columns;

    // `groups` groups of `lanes` threads each own `rows_per_thread` rows. The feeders follow.
    int32_t lanes;
    int32_t groups;
    int32_t rows_per_thread;
    int32_t feeder_warps;

    int64_t batch;
    int32_t start;
    int32_t stop;
    bool reverse;
    int32_t segment;
    int64_t first_step;
    const int64_t* output_starts;
    const void* output_weights;
    const uint64_t* seed;
};

}  // namespace fastsde::cuda
