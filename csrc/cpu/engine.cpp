#include "cpu/engine.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <stdexcept>
#include <string>
#include <thread>

#include "cpu/float_mode.h"
#include "cpu/work_space.h"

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

const InstructionSet& instruction_set(std::string_view name) {
    for (const InstructionSet* candidate : instruction_sets()) {
        if (name == candidate->name) return *candidate;
    }
    throw std::invalid_argument("This processor cannot run " + std::string(name) + ".");
}

namespace {

constexpr auto kPollInterval = std::chrono::milliseconds(100);
// In vector operations. Less takes no longer than waking a thread.
constexpr double kWorkPerShare = 1 << 16;
// The clock is read about once a millisecond, however large or small a step is.
constexpr double kWorkBetweenPolls = 1 << 21;
constexpr int64_t kJumpElementsPerShare = 1 << 14;

// Reads a job's integers in order.
class Reader {
  public:
    explicit Reader(const std::vector<int64_t>& job) : job_(job) {}

    bool is_done() const { return position_ == job_.size(); }
    int64_t number() { return job_.at(position_++); }
    void* address() { return reinterpret_cast<void*>(static_cast<intptr_t>(number())); }

    // Its address, its gradient's, its rank, its shape and its strides.
    Operand tensor() {
        Operand operand{};
        void* const data = address();
        operand.gradient = address();
        const size_t rank = number(), shape_end = position_ + rank;
        position_ += 2 * rank;
        // Counted from the last axis. One that is missing, or of size 1, is shared.
        const auto size = [&](size_t axis) {
            return axis < rank ? job_.at(shape_end - 1 - axis) : 1;
        };
        const auto stride = [&](size_t axis) {
            return size(axis) == 1 ? 0 : job_.at(position_ - 1 - axis);
        };
        operand.values = {data, stride(2), stride(1)};
        operand.steps = size(2), operand.rows = size(1), operand.columns = size(0);
        return operand;
    }

  private:
    const std::vector<int64_t>& job_;
    size_t position_ = 0;
};

// Roughly, the vector operations of one step of one tile.
double work_of(const Code& code, const Kernel& kernel, int64_t rows) {
    double elements = 0;
    for (int32_t i = 0; i < code.instruction_count; ++i) {
        const Instruction& instruction = code.instructions[i];
        elements +=
            instruction.width * (instruction.op == Op::matmul ? instruction.arg_widths[0] : 8.0);
    }
    return 32 * (code.instruction_count + 1) + elements * rows / kernel.lanes;
}

struct Watch {
    const std::function<bool()>& interrupted;
    const std::thread::id caller = std::this_thread::get_id();
    std::atomic<bool> stopped{false};
    std::chrono::steady_clock::time_point next_poll =
        std::chrono::steady_clock::now() + kPollInterval;

    static bool should_stop(void* context) {
        Watch& watch = *static_cast<Watch*>(context);
        if (std::this_thread::get_id() == watch.caller && !watch.stopped &&
            std::chrono::steady_clock::now() >= watch.next_poll) {
            // Signal handlers are the caller's code, so they run in the usual mode.
            const FlushToZero usual(false);
            watch.stopped = watch.interrupted();
            watch.next_poll = std::chrono::steady_clock::now() + kPollInterval;
        }
        return watch.stopped;
    }
};

bool run(const Kernel& kernel, Task& task, const Threads& threads,
         const std::function<bool()>& interrupted) {
    const bool fits = task.columns_in_lanes
                          ? task.tile_rows > 0 && kernel.lanes >= 4
                          : task.tile_rows == kernel.lanes || task.tile_rows == 2 * kernel.lanes;
    if (!fits) throw std::invalid_argument("The engine has no tile of that shape.");
    const int64_t tiles = (task.batch + task.tile_rows - 1) / task.tile_rows;
    const double work =
        work_of(task.backward ? *task.backward : *task.forward, kernel, task.tile_rows);
    task.steps_between_polls = 1 + static_cast<int64_t>(kWorkBetweenPolls / work);
    // Fixed shares, added up in order, make gradients repeat bit for bit.
    const double worthwhile = std::min<double>(tiles, work * tiles * task.steps / kWorkPerShare);
    const int shares = static_cast<int>(std::clamp<double>(worthwhile, 1, threads.count));

    const WorkSpace space(kernel, task, shares);
    // A cache line apart.
    const int64_t pending_stride = task.operand_count + 16;
    std::vector<int32_t> pending(shares * pending_stride);
    kernel.pack_weights(task);
    Watch watch{interrupted};
    threads.run(shares, [&](int share) {
        // Rounded up, so that the caller, who watches for interrupts, has the largest share.
        const auto first_tile = [&](int64_t s) { return (tiles * s + shares - 1) / shares; };
        kernel.run_tiles(task,
                         Share{first_tile(share), first_tile(share + 1), space.of_share(share),
                               &pending[share * pending_stride], Watch::should_stop, &watch});
    });
    for (int share = 0; share < shares && task.backward; ++share)
        kernel.add_partial_sums(task, space.of_share(share));
    return !watch.stopped;
}

}  // namespace

bool solve(const InstructionSet& set, const Threads& threads, const Code* forward,
           const Code* backward, const std::vector<int64_t>& job,
           const std::function<bool()>& interrupted) {
    Reader read(job);
    const Kernel& kernel = read.number() == sizeof(float) ? set.float32 : set.float64;
    Task task{};
    task.forward = forward, task.backward = backward;
    task.columns_in_lanes = read.number();
    task.tile_rows = read.number();
    task.keeps_tape = read.number();
    task.tape_width = read.number();
    task.segment = read.number();
    task.steps = read.number();
    task.first_step = read.number();
    task.output_starts = static_cast<const int64_t*>(read.address());
    task.output_weights = read.address();
    task.seed = *static_cast<const uint64_t*>(read.address());
    void* const memory = read.address();
    const int64_t memory_bytes = read.number();
    task.memory = memory_bytes ? memory : nullptr;
    if (task.keeps_tape) task.segment = task.steps;

    std::vector<void*> states((backward ? backward : forward)->state_count);
    for (void*& state : states) state = read.address();
    task.states = states.data();
    const Operand trajectory = read.tensor();
    task.trajectory = trajectory.values;
    task.batch = trajectory.rows;
    std::vector<Operand> operands;
    operands.reserve(job.size() / 5);
    while (!read.is_done()) operands.push_back(read.tensor());
    task.operands = operands.data();
    task.operand_count = static_cast<int32_t>(operands.size());

    if (!backward) {
        prefer_huge_pages(memory, memory_bytes);
        prefer_huge_pages(trajectory.values.data, trajectory.steps * trajectory.rows *
                                                      trajectory.columns * kernel.element_size);
    }
    return run(kernel, task, threads, interrupted);
}

void jump(const InstructionSet& set, const Threads& threads, const JumpStep& step) {
    const int64_t elements = step.rows * step.positions * step.channels;
    for (void* fresh :
         {step.backward ? step.state : nullptr, step.backward ? step.drift : step.next}) {
        if (fresh) prefer_huge_pages(fresh, elements * step.element_size);
    }
    const int shares =
        static_cast<int>(std::clamp<int64_t>(elements / kJumpElementsPerShare, 1, threads.count));
    threads.run(shares, [&](int share) { set.jump(step, share, shares); });
}

double spin(const InstructionSet& set, const Threads& threads, int64_t rounds) {
    std::atomic<double> flops_each{0};
    threads.run(threads.count, [&](int) { flops_each = set.spin(rounds); });
    return flops_each * threads.count;
}

}  // namespace fastsde::cpu
