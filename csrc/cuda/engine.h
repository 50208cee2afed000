// The CUDA engine, without CUDA's headers. All functions throw std::runtime_error if CUDA fails.
#pragma once

#include <string_view>

#include "cuda/task.h"
#include "shared/jump.h"

namespace fastsde::cuda {

struct Card {
    int multiprocessors;
    // The most that one block may ask for.
    int shared_bytes;
};

// Also checks that the card and its driver can run this build.
Card open_card(int device);

struct Launch {
    Task task;
    // What belongs at task.tables: all of the work space but the packed weights.
    std::string_view description;
    int element_size;
    int shared_bytes;
    int device;
    void* stream;
};

// Only queues kernels: it neither allocates nor waits. The device must have been opened.
void run(const Launch& launch);

// Likewise.
void run_jump(const JumpStep& step, int device, void* stream);

}  // namespace fastsde::cuda
