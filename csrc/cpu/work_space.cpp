#include "cpu/work_space.h"

#include <algorithm>
#include <stdexcept>

#ifdef __linux__
#include <sys/mman.h>
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace fastsde::cpu {
namespace {

constexpr int64_t kCacheLine = 64;

int64_t round_up(int64_t value, int64_t multiple) {
    return (value + multiple - 1) / multiple * multiple;
}

void require_extent(const Operand& array, int64_t steps, int64_t rows, int64_t columns) {
    if (array.steps < steps || array.rows != rows || array.columns != columns) {
        throw std::invalid_argument("An array does not have the shape that the program reads.");
    }
}

void check_lookup(const Task& task, const int32_t* arrays, int32_t count, int32_t width) {
    require_extent(task.operands[arrays[0]], 1, 1, task.steps);
    require_extent(task.operands[arrays[1]], task.steps, 1, count - 2);
    const auto* index = static_cast<const int64_t*>(task.operands[arrays[0]].values.data);
    const auto [lowest, highest] = std::minmax_element(index, index + task.steps);
    for (int32_t term = 2; term < count; ++term) {
        require_extent(task.operands[arrays[term]], 1, task.batch, width);
        if (*lowest < 0 || *highest >= task.operands[arrays[term]].steps) {
            throw std::out_of_range("A lookup's index is outside its data.");
        }
    }
}

}  // namespace

void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
    constexpr int64_t kHugePage = 2 << 20;
    const int64_t address = reinterpret_cast<intptr_t>(start), first = round_up(address, kHugePage);
    const int64_t length = (address + bytes - first) / kHugePage * kHugePage;
    // Only advice: if it is refused, small pages do as well, more slowly.
    if (length > 0) madvise(reinterpret_cast<void*>(first), length, MADV_HUGEPAGE);
#endif
}

int64_t Arena::take(int64_t elements) {
    const int64_t start = bytes_, end = start + round_up(elements * element_size_, kCacheLine);
#ifdef __SANITIZE_ADDRESS__
    gaps_.push_back(end);
#endif
    bytes_ = end + kCacheLine;
    return start / element_size_;
}

void Arena::guard([[maybe_unused]] char* base) const {
#ifdef __SANITIZE_ADDRESS__
    for (const int64_t gap : gaps_) __asan_poison_memory_region(base + gap, kCacheLine);
#endif
}

WorkSpace::WorkSpace(const Kernel& kernel, Task& task, int shares)
    : lanes_(kernel.lanes), shared_(kernel.element_size), own_(kernel.element_size) {
    if (task.forward) {
        reserve_for(*task.forward, task);
        task.forward_registers = own_.take(task.forward->register_columns * task.tile_rows);
        task.output = own_.take(padded(task.forward->states[0].width) * task.tile_rows);
    }
    if (task.backward) {
        reserve_for(*task.backward, task);
        task.backward_registers = own_.take(task.backward->register_columns * task.tile_rows);
        if (task.forward)
            task.segment_tape = own_.take(task.segment * task.tape_width * task.tile_rows);
    }
    task.row_scratch = own_.take(scratch_columns_ * task.tile_rows);
    const int64_t bytes = shared_.bytes() + shares * own_.bytes();
    memory_.reset(new char[bytes + kCacheLine]);
    start_ = memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) % kCacheLine;
    prefer_huge_pages(start_, bytes);
    shared_.guard(start_);
    for (int share = 0; share < shares; ++share) own_.guard(static_cast<char*>(of_share(share)));
    task.shared_space = start_;
}

int64_t WorkSpace::padded(int64_t columns) const { return round_up(columns, lanes_); }

void WorkSpace::reserve_for(const Code& code, Task& task) {
    for (int32_t i = 0; i < code.instruction_count; ++i) {
        const Instruction& instruction = code.instructions[i];
        if (instruction.array_count == 0) continue;
        const int32_t* arrays = code.details + instruction.detail;
        const int32_t* detail = arrays + instruction.array_count;
        Operand& operand = task.operands[arrays[0]];
        const bool has_sums = operand.sums.total != kNowhere;
        if (instruction.op == Op::lookup) {
            check_lookup(task, arrays, instruction.array_count, instruction.width);
        } else if (instruction.op == Op::load || instruction.op == Op::take) {
            require_extent(operand, detail[0] ? task.steps : 1, detail[1] ? task.batch : 1,
                           instruction.op == Op::load ? instruction.width : detail[2]);
        } else if (instruction.op == Op::row_matmul) {
            const int64_t inputs = instruction.arg_widths[0], outputs = instruction.width;
            require_extent(operand, 1, task.batch, inputs * outputs);
            scratch_columns_ = std::max(scratch_columns_, inputs + outputs);
        } else if (instruction.op == Op::row_matmul_gradient) {
            const int64_t height = instruction.arg_widths[0], width = instruction.arg_widths[1];
            require_extent(operand, 1, task.batch, height * width);
            scratch_columns_ = std::max(scratch_columns_, height + width);
        } else if (instruction.op == Op::matmul) {
            const int32_t inputs = instruction.arg_widths[0], outputs = instruction.width;
            require_extent(operand, 1, detail[0] ? inputs : outputs, detail[0] ? outputs : inputs);
            const bool transposed = task.columns_in_lanes != (detail[0] != 0);
            if (operand.packed[transposed] != kNowhere) continue;
            operand.packed[transposed] =
                shared_.take(transposed ? padded(operand.rows) * operand.columns
                                        : operand.rows * padded(operand.columns));
        } else if (instruction.op == Op::weight_gradient && !has_sums) {
            if (!task.columns_in_lanes && task.tile_rows > kPendingRows)
                throw std::invalid_argument("The tile is too tall for a weight's gradient.");
            reserve_weight_sums(operand);
        } else if ((instruction.op == Op::load_gradient || instruction.op == Op::take_gradient) &&
                   !detail[1] && !has_sums) {
            PartialSums& sums = operand.sums;
            sums.height = operand.steps, sums.width = operand.columns;
            sums.stride = padded(sums.width) / lanes_;
            sums.vectors = sums.height * sums.stride;
            sums.total = own_.take(sums.vectors * lanes_);
        }
    }
}

void WorkSpace::reserve_weight_sums(Operand& weight) {
    // Products are formed for several rows of the sums at a time, and for whole vectors of columns.
    const auto work = [&](int64_t height, int64_t width) {
        return round_up(height, std::min(lanes_, 8)) * padded(width);
    };
    PartialSums& sums = weight.sums;
    sums.transposed = work(weight.columns, weight.rows) < work(weight.rows, weight.columns);
    sums.height = sums.transposed ? weight.columns : weight.rows;
    sums.width = sums.transposed ? weight.rows : weight.columns;
    sums.stride = padded(sums.height);
    sums.vectors = sums.stride * padded(sums.width) / lanes_;
    sums.total = own_.take(sums.vectors * lanes_);
    sums.left = own_.take(padded(sums.height) * kPendingRows);
    sums.right = own_.take(padded(sums.width) * kPendingRows);
}

}  // namespace fastsde::cpu
