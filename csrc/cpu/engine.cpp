#include "cpu/engine.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <stdexcept>

#include "cpu/float_mode.h"

#ifdef __linux__
#include <sys/mman.h>
#endif
#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace fastsde::cpu {

extern const InstructionSet baseline, avx2, avx512;

const std::vector<const InstructionSet*>& instruction_sets() {
    static const auto sets = [] {
        std::vector<const InstructionSet*> found;
#ifdef FASTSDE_AVX512
        if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
            found.push_back(&avx512);
        }
#endif
#ifdef FASTSDE_AVX2
        if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&avx2);
#endif
        found.push_back(&baseline);
        return found;
    }();
    return sets;
}

namespace {

constexpr int64_t kCacheLine = 64;
constexpr auto kPollInterval = std::chrono::milliseconds(100);

int64_t round_up(int64_t value, int64_t multiple) {
    return (value + multiple - 1) / multiple * multiple;
}

// Lays buffers out one after another, each on its own cache lines and with a gap after it.
class Arena {
  public:
    explicit Arena(int element_size) : element_size_(element_size) {}

    int64_t take(int64_t elements) {
        const int64_t start = bytes_;
        gaps_.push_back(start + round_up(elements * element_size_, kCacheLine));
        bytes_ = gaps_.back() + kCacheLine;
        return start / element_size_;
    }

    int64_t bytes() const { return bytes_; }

    // Lets AddressSanitizer see an overrun from one buffer into the next.
    void guard([[maybe_unused]] char* base, [[maybe_unused]] bool poisoned) const {
#ifdef __SANITIZE_ADDRESS__
        for (const int64_t gap : gaps_) {
            (poisoned ? __asan_poison_memory_region : __asan_unpoison_memory_region)(base + gap,
                                                                                     kCacheLine);
        }
#endif
    }

  private:
    int element_size_;
    int64_t bytes_ = 0;
    std::vector<int64_t> gaps_;
};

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

void reserve_for(const Code& code, const Kernel& kernel, const Task& task, Arena& shared,
                 Arena& own) {
    for (int32_t i = 0; i < code.instruction_count; ++i) {
        const Instruction& instruction = code.instructions[i];
        if (instruction.array_count == 0) continue;
        const int32_t* arrays = code.details + instruction.detail;
        const int32_t* detail = arrays + instruction.array_count;
        Operand& operand = task.operands[arrays[0]];
        const bool has_partial_sum = operand.partial_sum != kNowhere;
        if (instruction.op == Op::lookup) {
            check_lookup(task, arrays, instruction.array_count, instruction.width);
        } else if (instruction.op == Op::load) {
            require_extent(operand, detail[0] ? task.steps : 1, detail[1] ? task.batch : 1,
                           instruction.width);
        } else if (instruction.op == Op::matmul && operand.packed[detail[0]] == kNowhere) {
            const int32_t inputs = instruction.arg_widths[0], outputs = instruction.width;
            require_extent(operand, 1, detail[0] ? inputs : outputs, detail[0] ? outputs : inputs);
            operand.packed[detail[0]] = shared.take(operand.rows * operand.columns);
        } else if (instruction.op == Op::weight_gradient && !has_partial_sum) {
            operand.partial_stride = round_up(operand.columns, 2 * kernel.lanes);
            operand.partial_sum = own.take(operand.rows * operand.partial_stride);
            operand.pending_left = own.take(operand.rows * kernel.pending_rows);
            operand.pending_right = own.take(operand.partial_stride * kernel.pending_rows);
        } else if (instruction.op == Op::load_gradient && !detail[1] && !has_partial_sum) {
            operand.partial_stride = round_up(operand.columns, kernel.lanes);
            operand.partial_sum = own.take(operand.steps * operand.partial_stride);
        }
    }
}

struct Watch {
    const Host& host;
    std::atomic<bool>& stopped;
    bool is_caller;
    std::chrono::steady_clock::time_point next_poll =
        std::chrono::steady_clock::now() + kPollInterval;

    static bool should_stop(void* context) {
        Watch& watch = *static_cast<Watch*>(context);
        if (watch.is_caller && !watch.stopped &&
            std::chrono::steady_clock::now() >= watch.next_poll) {
            // Signal handlers are the caller's code, so they run in the usual mode.
            const FlushToZero usual(false);
            watch.stopped = watch.host.interrupted();
            watch.next_poll = std::chrono::steady_clock::now() + kPollInterval;
        }
        return watch.stopped;
    }
};

bool is_calling_thread() {
#ifdef _OPENMP
    return omp_get_thread_num() == 0;
#else
    return true;
#endif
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

bool run(const Kernel& kernel, Task task, const Host& host) {
    if (task.tile_rows != kernel.lanes && task.tile_rows != 2 * kernel.lanes) {
        throw std::invalid_argument("A tile must be one or two vectors of rows.");
    }
    for (int32_t i = 0; i < task.operand_count; ++i) {
        Operand& operand = task.operands[i];
        operand.packed[0] = operand.packed[1] = operand.partial_sum = operand.pending_left =
            kNowhere;
    }
    Arena shared(kernel.element_size), own(kernel.element_size);
    if (task.forward) {
        reserve_for(*task.forward, kernel, task, shared, own);
        task.forward_registers = own.take(task.forward->register_columns * task.tile_rows);
    }
    if (task.backward) {
        reserve_for(*task.backward, kernel, task, shared, own);
        task.backward_registers = own.take(task.backward->register_columns * task.tile_rows);
        if (task.forward)
            task.segment_tape = own.take(task.segment * task.tape_width * task.tile_rows);
    }

    // Fixed shares, added up in order, make gradients repeat bit for bit.
    const int64_t tiles = (task.batch + task.tile_rows - 1) / task.tile_rows;
    const int shares = static_cast<int>(std::clamp<int64_t>(tiles, 1, std::max(1, host.threads)));
    const int64_t pending_stride = round_up(task.operand_count + 1, kCacheLine);
    std::vector<int32_t> pending(shares * pending_stride);
    char* const memory = static_cast<char*>(host.allocate(shared.bytes() + shares * own.bytes()));
    prefer_huge_pages(memory, shared.bytes() + shares * own.bytes());
    const auto space = [&](int share) { return memory + shared.bytes() + share * own.bytes(); };
    const auto guard = [&](bool poisoned) {
        shared.guard(memory, poisoned);
        for (int share = 0; share < shares; ++share) own.guard(space(share), poisoned);
    };
    guard(true);
    task.shared_space = memory;
    kernel.pack_weights(task);

    std::atomic<bool> stopped{false};
    const auto run_share = [&](int share, bool is_caller) {
        // Whatever mode this thread was left in, so that values do not depend on who runs a tile.
        const FlushToZero mode(false);
        Watch watch{host, stopped, is_caller};
        // Rounded up, so that the caller, who watches for interrupts, has the largest share.
        const auto first_tile = [&](int64_t s) { return (tiles * s + shares - 1) / shares; };
        kernel.run_tiles(task, Share{first_tile(share), first_tile(share + 1), space(share),
                                     &pending[share * pending_stride], Watch::should_stop, &watch});
    };
    if (shares == 1) {
        // No OpenMP at all: its threads do not survive the fork that makes a DataLoader worker.
        run_share(0, true);
    } else {
#ifdef _OPENMP
#pragma omp parallel for num_threads(host.threads) schedule(static, 1)
#endif
        for (int share = 0; share < shares; ++share) run_share(share, is_calling_thread());
    }
    for (int share = 0; share < shares && task.backward; ++share)
        kernel.add_partial_sums(task, space(share));
    guard(false);
    return !stopped;
}

}  // namespace fastsde::cpu
