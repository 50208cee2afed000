#include "cpu/engine.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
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
constexpr int64_t kBytesPerShare = 1 << 18;
constexpr int64_t kJumpElementsPerShare = 1 << 14;

// Reads a job's integers in order.
class Reader {
  public:
    explicit Reader(const std::vector<int64_t>& job) : job_(job) {}

    bool is_done() const { return position_ == job_.size(); }
    int64_t number() { return job_.at(position_++); }
    void* address() { return reinterpret_cast<void*>(static_cast<intptr_t>(number())); }

    // Its address, its rank, its shape and its strides.
    Operand tensor() {
        Operand operand{};
        void* const data = address();
        const size_t rank = number(), shape_end = position_ + rank;
        position_ += 2 * rank;
        // Counted from the last axis. One that is missing, or of size 1, is shared.
        const auto size = [&](size_t axis) {
            return axis < rank ? job_.at(shape_end - 1 - axis) : 1;
        };
        const auto stride = [&](size_t axis) {
            return size(axis) == 1 ? 0 : job_.at(position_ - 1 - axis);
        };
        operand.rank = static_cast<int>(rank);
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
            instruction.width * (instruction.op == Op::matmul || instruction.op == Op::row_matmul
                                     ? instruction.arg_widths[0]
                                     : 8.0);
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
                          : task.tile_rows > 0 && task.tile_rows % kernel.lanes == 0;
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

// `count` rows of `bytes` each. Strides are in bytes too.
struct Rows {
    char* data;
    int64_t stride, count, bytes;

    char* operator[](int64_t row) const { return data + row * stride; }

    // visit(row), on as many threads as that is worth.
    template <class Visit>
    void for_each(const Threads& threads, Visit visit) const {
        const int shares =
            static_cast<int>(std::clamp<int64_t>(count * bytes / kBytesPerShare, 1, threads.count));
        const auto run_share = [&](int share) {
            const int64_t end = count * (share + 1) / shares;
            for (int64_t row = count * share / shares; row < end; ++row) visit(row);
        };
        shares == 1 ? run_share(0) : threads.run(shares, run_share);
    }

    // With no source, zeros.
    void fill(const Threads& threads, const char* source = nullptr, int64_t step = 0) const {
        for_each(threads, [&](int64_t row) {
            source ? std::memcpy((*this)[row], source + row * step, bytes)
                   : std::memset((*this)[row], 0, bytes);
        });
    }

    template <class T>
    void add(const Threads& threads, const Rows& other) const {
        for_each(threads, [&](int64_t row) {
            T* const target = reinterpret_cast<T*>((*this)[row]);
            const T* const source = reinterpret_cast<const T*>(other[row]);
            for (size_t i = 0; i < bytes / sizeof(T); ++i) target[i] += source[i];
        });
    }
};

}  // namespace

bool solve(const InstructionSet& set, const Threads& threads, const Code* forward,
           const Code* backward, const std::vector<int64_t>& job,
           const std::function<bool()>& interrupted) {
    Reader read(job);
    const Kernel& kernel = read.number() == sizeof(float) ? set.float32 : set.float64;
    Task task{};
    task.forward = forward, task.backward = backward;
    task.batch = read.number();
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

    task.trajectory.data = read.address();
    task.trajectory.step_stride = read.number();
    task.trajectory.row_stride = read.number();
    // With no trajectory, or no cotangent of it, there are no outputs.
    const std::vector<int64_t> no_outputs(task.trajectory.data ? 0 : task.steps + 1);
    if (!task.trajectory.data) task.output_starts = no_outputs.data();

    // The loops advance the states in place, so they start from copies.
    const Code& code = backward ? *backward : *forward;
    const int64_t size = kernel.element_size;
    const auto rows_of = [&](void* data, int64_t stride, int state) {
        return Rows{static_cast<char*>(data), stride * size, task.batch,
                    code.states[state].width * size};
    };
    std::vector<void*> states(code.state_count);
    for (int32_t i = 0; i < code.state_count; ++i) {
        const char* const source = static_cast<const char*>(read.address());
        const int64_t stride = read.number();
        states[i] = read.address();
        if (source != states[i])
            rows_of(states[i], code.states[i].width, i).fill(threads, source, stride * size);
    }
    task.states = states.data();

    std::vector<std::array<int64_t, 3>> gradients(read.number());
    for (auto& gradient : gradients) gradient = {read.number(), read.number(), read.number()};
    std::vector<Operand> operands;
    operands.reserve(job.size() / 4);
    while (!read.is_done()) operands.push_back(read.tensor());
    for (const auto& [position, address, first_stride] : gradients) {
        Operand& operand = operands.at(position);
        operand.gradient = reinterpret_cast<void*>(static_cast<intptr_t>(address));
        operand.gradient_stride = operand.rank == 2 ? first_stride : operand.columns;
        Rows{static_cast<char*>(operand.gradient), operand.gradient_stride * size,
             operand.steps * operand.rows, operand.columns * size}
            .fill(threads);
    }
    task.operands = operands.data();
    task.operand_count = static_cast<int32_t>(operands.size());

    const Rows y = rows_of(states[0], code.states[0].width, 0);
    const Rows start = rows_of(task.trajectory.data, task.trajectory.row_stride, 0);
    if (!backward) prefer_huge_pages(memory, memory_bytes);
    if (!backward && start.data) {
        prefer_huge_pages(start.data, (task.output_starts[task.steps] + 1) * y.count * y.bytes);
        start.fill(threads, y.data, y.stride);
    }
    if (!run(kernel, task, threads, interrupted)) return false;
    if (backward && start.data)
        size == sizeof(float) ? y.add<float>(threads, start) : y.add<double>(threads, start);
    return true;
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
