// Runs work on torch's own threads, with any compiler, and without linking to torch or OpenMP.
#pragma once

#include <functional>

namespace fastsde::cpu {

// `GOMP_parallel`, which GNU's, LLVM's and Intel's OpenMP runtimes all export.
using OpenMpEntry = void (*)(void (*work)(void*), void* data, unsigned threads, unsigned flags);

struct Threads {
    int count;
    // If null, threads are started for the one call.
    OpenMpEntry openmp;

    // Calls work(share) once for each share, and share 0 on this thread. It must not throw.
    void run(int shares, const std::function<void(int share)>& work) const;
};

}  // namespace fastsde::cpu
