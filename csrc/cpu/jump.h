// The jump-diffusion step on the CPU.
#pragma once

#include <string_view>

#include "shared/jump.h"

namespace fastsde::cpu {

// Does one of `shares` equal parts of the step.
using JumpKernel = void(const JumpStep& step, int share, int shares);

// The instruction set must be one of `instruction_sets()`.
void run_jump(const JumpStep& step, std::string_view instruction_set, int threads);

}  // namespace fastsde::cpu
