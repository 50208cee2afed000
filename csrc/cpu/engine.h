// The CPU engine: tiles of batch rows, each taken through all the steps by one thread.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "cpu/kernel.h"
#include "cpu/threads.h"

namespace fastsde::cpu {

// Best first: those that are built in and that this processor can run.
const std::vector<const InstructionSet*>& instruction_sets();
const InstructionSet& instruction_set(std::string_view name);

// Runs the backward pass if there is one, else the forward pass. False if interrupted.
// `job` is the list of integers that fastsde/backends/cpu.py writes. `interrupted` is asked now and
// then, on the calling thread only, and must not throw.
bool solve(const InstructionSet& set, const Threads& threads, const Code* forward,
           const Code* backward, const std::vector<int64_t>& job,
           const std::function<bool()>& interrupted);

void jump(const InstructionSet& set, const Threads& threads, const JumpStep& step);

// Keeps every thread at the processor's peak for a while, and returns the flops done.
double spin(const InstructionSet& set, const Threads& threads, int64_t rounds);

}  // namespace fastsde::cpu
