// The memory that a solve needs only while it runs.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cpu/kernel.h"

namespace fastsde::cpu {

// For fresh buffers, whose page faults would otherwise cost more than filling them.
void prefer_huge_pages(void* start, int64_t bytes);

// Lays buffers out one after another, each on its own cache lines and with a gap after it.
class Arena {
  public:
    explicit Arena(int element_size) : element_size_(element_size) {}

    int64_t take(int64_t elements);
    int64_t bytes() const { return bytes_; }
    // Lets AddressSanitizer see an overrun from one buffer into the next.
    void guard(char* base) const;

  private:
    int element_size_;
    int64_t bytes_ = 0;
    std::vector<int64_t> gaps_;
};

// One part that all threads read, and one for each share.
class WorkSpace {
  public:
    // Checks the task's arrays against its programs, and fills in its offsets.
    WorkSpace(const Kernel& kernel, Task& task, int shares);

    void* of_share(int share) const { return start_ + shared_.bytes() + share * own_.bytes(); }

  private:
    void reserve_for(const Code& code, Task& task);
    void reserve_weight_sums(Operand& weight);
    int64_t padded(int64_t columns) const;

    const int lanes_;
    int64_t scratch_columns_ = 0;
    Arena shared_, own_;
    std::unique_ptr<char[]> memory_;
    char* start_;
};

}  // namespace fastsde::cpu
