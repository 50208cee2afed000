#include "cpu/jump.h"

#include <algorithm>

#include "cpu/float_mode.h"

namespace fastsde::cpu {

JumpKernel jump_baseline, jump_avx2, jump_avx512;

namespace {

// Fewer take less time than waking a thread.
constexpr int64_t kElementsPerShare = 1 << 14;

JumpKernel* find_kernel([[maybe_unused]] std::string_view instruction_set) {
#ifdef FASTSDE_AVX512
    if (instruction_set == "avx512") return jump_avx512;
#endif
#ifdef FASTSDE_AVX2
    if (instruction_set == "avx2") return jump_avx2;
#endif
    return jump_baseline;
}

}  // namespace

void run_jump(const JumpStep& step, std::string_view instruction_set, int threads) {
    JumpKernel* const kernel = find_kernel(instruction_set);
    const int64_t elements = step.rows * step.positions * step.channels;
    const int shares =
        static_cast<int>(std::clamp<int64_t>(elements / kElementsPerShare, 1, threads));
    const auto run_share = [&](int share) {
        const FlushToZero mode(false);
        kernel(step, share, shares);
    };
    // As in the engine, one share must not enter OpenMP, which does not survive a fork.
    if (shares == 1) return run_share(0);
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) schedule(static, 1)
#endif
    for (int share = 0; share < shares; ++share) run_share(share);
}

}  // namespace fastsde::cpu
