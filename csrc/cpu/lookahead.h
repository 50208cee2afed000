// Brings what the next step needs into the cache, a few lines at a time. Asked for all at once,
// they would fill the processor's queue of misses, and it would wait instead of multiplying.
#pragma once

#include <cstdint>

#include "shared/portability.h"

namespace fastsde::cpu {
namespace {

constexpr int64_t kLine = 64;

// For a few lines only.
FASTSDE_INLINE void fetch_now(const void* start, int64_t bytes) {
    for (int64_t offset = 0; offset < bytes; offset += kLine)
        __builtin_prefetch(static_cast<const char*>(start) + offset);
}

class Lookahead {
  public:
    // `count` runs of `bytes`, `stride` bytes apart. Only advice: it may be dropped.
    void want(const void* start, int64_t bytes, int64_t stride = 0, int64_t count = 1) {
        if (stride == bytes) bytes *= count, count = 1;
        if (added_ - taken_ == kCapacity || bytes == 0) return;
        queue_[added_++ % kCapacity] = {reinterpret_cast<uintptr_t>(start), bytes, stride, count};
        lines_ += (bytes / kLine + 1) * count;
    }

    // Steps are alike, so the last one tells how many lines each `fetch` must take.
    void start_step() {
        lines_each_ = lines_ / (fetches_ + 1) + 1;
        lines_ = fetches_ = 0;
    }

    // To be called every few hundred cycles.
    FASTSDE_INLINE void fetch() {
        ++fetches_;
        uintptr_t line = line_;
        for (int64_t left = lines_each_; left > 0; --left, line += kLine) {
            if (line >= end_) {
                if (added_ == taken_) break;
                Runs& runs = queue_[taken_ % kCapacity];
                line = runs.start / kLine * kLine;
                end_ = runs.start + runs.bytes;
                runs.start += runs.stride;
                taken_ += --runs.count == 0;
            }
            __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
        }
        line_ = line;
    }

  private:
    static constexpr unsigned kCapacity = 16;

    // Addresses as integers, since they may lie past their arrays.
    struct Runs {
        uintptr_t start;
        int64_t bytes, stride, count;
    };

    Runs queue_[kCapacity];
    unsigned added_ = 0, taken_ = 0;
    uintptr_t line_ = 0, end_ = 0;
    int64_t lines_ = 0, fetches_ = 0, lines_each_ = 0;
};

}  // namespace
}  // namespace fastsde::cpu
