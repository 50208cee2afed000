// The forward and backward loops. Compiled once for each instruction set, named by FASTSDE_ISA.
#include "cpu/float_mode.h"
#include "cpu/interpreter.h"
#include "cpu/jump_kernel.h"

namespace fastsde::cpu {
namespace {

// One tile's trip through all the steps. The passes return false if they were interrupted.
template <class T>
class Trip {
    using V = Vector<T>;

  public:
    Trip(const Task& task, const Share& share, int64_t number, int64_t& steps_until_poll)
        : task_(task),
          share_(share),
          steps_until_poll_(steps_until_poll),
          segments_((task.steps + task.segment - 1) / task.segment) {
        const int64_t first_row = number * task.tile_rows, remaining = task.batch - first_row;
        const int rows = static_cast<int>(remaining < task.tile_rows ? remaining : task.tile_rows);
        const int depth = task.columns_in_lanes ? rows : vectors_for<T>(task.tile_rows);
        tile_ = {first_row, rows, depth, task.columns_in_lanes};
    }

    bool forward() {
        Interpreter<T> loop(task_, share_, *task_.forward, task_.forward_registers, tile_);
        loop.read_states();
        for (int64_t segment = 0; segment < segments_; ++segment) {
            if (task_.memory && !task_.keeps_tape) loop.checkpoint(checkpoint(segment), false);
            if (!run(loop, segment, false)) return false;
        }
        loop.write_states();
        return true;
    }

    bool backward() {
        Interpreter<T> loop(task_, share_, *task_.backward, task_.backward_registers, tile_);
        loop.read_states();
        if (task_.forward) {
            Interpreter<T> replay(task_, share_, *task_.forward, task_.forward_registers, tile_);
            for (int64_t segment = segments_ - 1; segment >= 0; --segment) {
                replay.checkpoint(checkpoint(segment), true);
                if (!run(replay, segment, false) || !run(loop, segment, true)) return false;
            }
        } else if (!run(loop, 0, true)) {
            return false;
        }
        loop.write_states();
        return true;
    }

  private:
    FASTSDE_OUTLINE bool run(Interpreter<T>& loop, int64_t segment, bool is_backward) {
        // Gradients that fade over thousands of steps would otherwise run many times slower.
        const FlushToZero mode(is_backward);
        const int64_t first = segment * task_.segment;
        const int64_t count = segment + 1 < segments_ ? task_.segment : task_.steps - first;
        const int direction = is_backward ? -1 : 1;
        int64_t frame = is_backward ? count - 1 : 0;
        for (int64_t left = count; left > 0; --left, frame += direction) {
            loop.advance(first + frame, tape(frame), left > 1 ? tape(frame + direction) : nullptr);
            if (--steps_until_poll_ > 0) continue;
            steps_until_poll_ = task_.steps_between_polls;
            if (share_.should_stop(share_.context)) return false;
        }
        return true;
    }

    // In the task's memory each tile has `count` frames, of `panels` each.
    V* stored(int64_t frame, int64_t count, int64_t panels) const {
        const int64_t earlier = tile_.first_row / (tile_.columns_in_lanes ? 1 : kLanes<T>);
        return static_cast<V*>(task_.memory) + (earlier * count + frame * tile_.depth) * panels;
    }

    V* checkpoint(int64_t segment) const {
        int64_t panels = 0;
        for (int32_t i = 0; i < task_.forward->state_count; ++i)
            panels += panels_of<T>(tile_, task_.forward->states[i].width);
        return stored(segment, segments_, panels);
    }

    V* tape(int64_t frame) const {
        const int64_t panels = panels_of<T>(tile_, task_.tape_width);
        if (task_.keeps_tape) return stored(frame, task_.steps, panels);
        if (!task_.backward) return nullptr;
        T* const start = static_cast<T*>(share_.space) + task_.segment_tape;
        return reinterpret_cast<V*>(start) + frame * panels * tile_.depth;
    }

    const Task& task_;
    const Share& share_;
    int64_t& steps_until_poll_;
    const int64_t segments_;
    Tile tile_;
};

template <class T>
void pack_weights(const Task& task) {
    for (int32_t i = 0; i < task.operand_count; ++i) {
        const Operand& weight = task.operands[i];
        for (int transposed = 0; transposed < 2; ++transposed) {
            if (weight.packed[transposed] == kNowhere) continue;
            T* const panels = static_cast<T*>(task.shared_space) + weight.packed[transposed];
            pack(reinterpret_cast<Vector<T>*>(panels), static_cast<const T*>(weight.values.data),
                 weight.rows, weight.columns, weight.values.row_stride, transposed);
        }
    }
}

template <class T>
void run_tiles(const Task& task, const Share& share) {
    for (int32_t i = 0; i < task.operand_count; ++i) {
        const PartialSums& sums = task.operands[i].sums;
        if (sums.total != kNowhere)
            std::memset(static_cast<T*>(share.space) + sums.total, 0, sums.vectors * kVectorBytes);
    }
    int64_t steps_until_poll = task.steps_between_polls;
    for (int64_t number = share.first_tile; number < share.end_tile; ++number) {
        Trip<T> trip(task, share, number, steps_until_poll);
        if (!(task.backward ? trip.backward() : trip.forward())) return;
    }
    Lookahead nothing;
    for (int32_t i = 0; i < task.operand_count; ++i) {
        if (share.pending[i])
            OuterProducts<T>(task.operands[i], share, share.pending[i]).flush(nothing);
    }
}

template <class T>
void add_partial_sums(const Task& task, const void* space) {
    for (int32_t i = 0; i < task.operand_count; ++i) {
        const PartialSums& sums = task.operands[i].sums;
        if (sums.total == kNowhere) continue;
        const auto* partial =
            reinterpret_cast<const Vector<T>*>(static_cast<const T*>(space) + sums.total);
        T* const gradient = static_cast<T*>(task.operands[i].gradient);
        const int64_t stride = task.operands[i].gradient_stride;
        const int height = static_cast<int>(sums.height), width = static_cast<int>(sums.width);
        if (sums.left == kNowhere) {
            for (int64_t row = 0; row < height; ++row, partial += sums.stride)
                add_to_rows(Tile{0, 1, 1, true}, partial, width, gradient + row * width, 0, T{1});
        } else if (!sums.transposed) {
            const Tile all{0, height, static_cast<int>(sums.stride), true};
            add_to_rows(all, partial, width, gradient, stride, T{1});
        } else {
            for (int row = 0; row < width; row += kLanes<T>, partial += sums.stride) {
                const Tile some{0, smaller(kLanes<T>, width - row), 1, false};
                add_to_rows(some, partial, height, gradient + row * stride, stride, T{1});
            }
        }
    }
}

// As many independent sums as a product keeps, with no loads at all: the processor's peak.
double spin(int64_t rounds) {
    using V = Vector<float>;
    constexpr int kSums = kVectorRegisters * 3 / 4;
    volatile float unknown = 0.5f;
    const V factor = splat<V>(unknown);
    V sums[kSums];
    for (V& sum : sums) sum = splat<V>(unknown);
    for (int64_t round = 0; round < rounds; ++round) {
        _Pragma("GCC unroll 24") for (V& sum : sums) sum = multiply_add(sum, factor, factor);
    }
    V total{};
    for (const V& sum : sums) total += sum;
    for (int lane = 0; lane < kLanes<float>; ++lane) unknown = total[lane];
    return 2.0 * rounds * kSums * kLanes<float>;
}

template <class T>
constexpr Kernel kKernel{sizeof(T), kLanes<T>, pack_weights<T>, run_tiles<T>, add_partial_sums<T>};

}  // namespace

#define FASTSDE_QUOTE(name) #name
#define FASTSDE_NAME_OF(name) FASTSDE_QUOTE(name)
extern const InstructionSet FASTSDE_ISA;
const InstructionSet FASTSDE_ISA{FASTSDE_NAME_OF(FASTSDE_ISA), kKernel<float>, kKernel<double>,
                                 jump, spin};

}  // namespace fastsde::cpu
