// The forward and backward loops. Compiled once for each instruction set, named by FASTSDE_ISA.
#include "cpu/float_mode.h"
#include "cpu/interpreter.h"

namespace fastsde::cpu {
namespace {

// Asks whether to stop about once a millisecond, however large or small a step is.
class Pacer {
  public:
    Pacer(const Share& share, const Code& code) : share_(share) {
        int64_t work = 1;
        for (int32_t i = 0; i < code.instruction_count; ++i) {
            const Instruction& instruction = code.instructions[i];
            work += 64 + int64_t{instruction.width} *
                             (instruction.op == Op::matmul ? instruction.arg_widths[0] : 8);
        }
        interval_ = countdown_ = 1 + (int64_t{1} << 20) / work;
    }

    bool should_stop() {
        if (--countdown_ > 0) return false;
        countdown_ = interval_;
        return share_.should_stop(share_.context);
    }

  private:
    const Share& share_;
    int64_t interval_, countdown_;
};

// One tile's trip through all the steps. The passes return false if they were interrupted.
template <class T>
class Trip {
  public:
    Trip(const Task& task, const Share& share, int64_t number, Pacer& pacer)
        : task_(task),
          share_(share),
          pacer_(pacer),
          number_(number),
          segments_((task.steps + task.segment - 1) / task.segment) {
        const int64_t first_row = number * task.tile_rows, remaining = task.batch - first_row;
        tile_ = {first_row,
                 static_cast<int>(remaining < task.tile_rows ? remaining : task.tile_rows),
                 static_cast<int>(task.tile_rows / kLanes<T>)};
    }

    bool forward() {
        Interpreter<T> loop(task_, share_, *task_.forward, task_.forward_registers, tile_);
        loop.read_states();
        for (int64_t segment = 0; segment < segments_; ++segment) {
            if (task_.memory && !task_.keeps_tape)
                loop.checkpoint(number_ * segments_ + segment, false);
            if (!run_forward(loop, segment)) return false;
        }
        loop.write_states();
        return true;
    }

    bool backward() {
        Interpreter<T> loop(task_, share_, *task_.backward, task_.backward_registers, tile_);
        loop.read_states();
        for (int64_t segment = segments_ - 1; segment >= 0; --segment) {
            if (task_.forward) {
                Interpreter<T> replay(task_, share_, *task_.forward, task_.forward_registers,
                                      tile_);
                replay.checkpoint(number_ * segments_ + segment, true);
                if (!run_forward(replay, segment)) return false;
            }
            // Gradients that fade over thousands of steps would otherwise run many times slower.
            const FlushToZero mode(true);
            for (int64_t step = end_of(segment) - 1; step >= segment * task_.segment; --step) {
                const bool is_far = task_.keeps_tape && step > 0;
                loop.advance(step, tape(segment, step), is_far ? tape(segment, step - 1) : nullptr);
                if (pacer_.should_stop()) return false;
            }
        }
        loop.write_states();
        return true;
    }

  private:
    bool run_forward(Interpreter<T>& loop, int64_t segment) {
        for (int64_t step = segment * task_.segment; step < end_of(segment); ++step) {
            const bool is_far = task_.keeps_tape && step + 1 < task_.steps;
            loop.advance(step, tape(segment, step), is_far ? tape(segment, step + 1) : nullptr);
            if (pacer_.should_stop()) return false;
        }
        return true;
    }

    int64_t end_of(int64_t segment) const {
        return segment + 1 < segments_ ? (segment + 1) * task_.segment : task_.steps;
    }

    Vector<T>* tape(int64_t segment, int64_t step) const {
        const int64_t frame = task_.tape_width * tile_.vectors;
        if (task_.keeps_tape)
            return static_cast<Vector<T>*>(task_.memory) + (number_ * task_.steps + step) * frame;
        if (!task_.backward) return nullptr;
        T* const start = static_cast<T*>(share_.space) + task_.segment_tape;
        return reinterpret_cast<Vector<T>*>(start) + (step - segment * task_.segment) * frame;
    }

    const Task& task_;
    const Share& share_;
    Pacer& pacer_;
    const int64_t number_, segments_;
    Tile tile_;
};

// A weight's partial sum has its rows; a table's has its steps.
int64_t partial_rows(const Operand& operand) { return operand.steps * operand.rows; }

template <class T>
void pack_weights(const Task& task) {
    const int vectors = static_cast<int>(task.tile_rows / kLanes<T>);
    T* const space = static_cast<T*>(task.shared_space);
    for (int32_t i = 0; i < task.operand_count; ++i) {
        const Operand& weight = task.operands[i];
        const T* values = static_cast<const T*>(weight.values.data);
        const int rows = static_cast<int>(weight.rows), columns = static_cast<int>(weight.columns);
        const int64_t stride = weight.values.row_stride;
        if (weight.packed[0] != kNowhere)
            pack(space + weight.packed[0], values, rows, columns, stride, 1, vectors);
        if (weight.packed[1] != kNowhere)
            pack(space + weight.packed[1], values, columns, rows, 1, stride, vectors);
    }
}

template <class T>
void run_tiles(const Task& task, const Share& share) {
    for (int32_t i = 0; i < task.operand_count; ++i) {
        const Operand& operand = task.operands[i];
        if (operand.partial_sum == kNowhere) continue;
        std::memset(static_cast<T*>(share.space) + operand.partial_sum, 0,
                    partial_rows(operand) * operand.partial_stride * sizeof(T));
    }
    Pacer pacer(share, task.backward ? *task.backward : *task.forward);
    for (int64_t number = share.first_tile; number < share.end_tile; ++number) {
        Trip<T> trip(task, share, number, pacer);
        if (!(task.backward ? trip.backward() : trip.forward())) return;
    }
    for (int32_t i = 0; i < task.operand_count; ++i) {
        if (share.pending[i]) outer_products<T>(task, share, i).flush();
    }
}

template <class T>
void add_partial_sums(const Task& task, const void* space) {
    for (int32_t i = 0; i < task.operand_count; ++i) {
        const Operand& operand = task.operands[i];
        if (operand.partial_sum == kNowhere) continue;
        // A weight's is in strips of columns: see OuterProducts. A table's is one strip.
        const int64_t rows = partial_rows(operand), columns = operand.columns;
        const int64_t strip =
            operand.pending_left == kNowhere ? operand.partial_stride : 2 * kLanes<T>;
        const T* partial = static_cast<const T*>(space) + operand.partial_sum;
        for (int64_t first = 0; first < columns; first += strip) {
            const int64_t count = first + strip < columns ? strip : columns - first;
            for (int64_t row = 0; row < rows; ++row, partial += strip) {
                T* total = static_cast<T*>(operand.gradient) + row * columns + first;
                for (int64_t column = 0; column < count; ++column) total[column] += partial[column];
            }
        }
    }
}

template <class T>
constexpr Kernel kKernel{sizeof(T),       kLanes<T>,    kPendingRows<T>,
                         pack_weights<T>, run_tiles<T>, add_partial_sums<T>};

}  // namespace

#define FASTSDE_QUOTE(name) #name
#define FASTSDE_NAME_OF(name) FASTSDE_QUOTE(name)
extern const InstructionSet FASTSDE_ISA;
const InstructionSet FASTSDE_ISA{FASTSDE_NAME_OF(FASTSDE_ISA), kKernel<float>, kKernel<double>};

}  // namespace fastsde::cpu
