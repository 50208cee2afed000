// The CPU engine: tiles of batch rows, each taken through all the steps by one thread.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "cpu/kernel.h"

namespace fastsde::cpu {

// Best first: those that are built in and that this processor can run.
const std::vector<const InstructionSet*>& instruction_sets();

struct Host {
    int threads;
    // Memory aligned to 64 bytes that outlives the call. Called once, before any work.
    std::function<void*(int64_t bytes)> allocate;
    // Asked now and then, on the calling thread only. Must not throw.
    std::function<bool()> interrupted;
};

// For fresh buffers, whose page faults would otherwise cost more than filling them.
void prefer_huge_pages(void* start, int64_t bytes);

// Runs the backward pass if the task has one, else the forward pass. False if interrupted.
bool run(const Kernel& kernel, Task task, const Host& host);

}  // namespace fastsde::cpu
