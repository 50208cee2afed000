// Runs a program's instructions on one tile.
#pragma once

#include "cpu/kernel.h"
#include "cpu/matmul.h"
#include "cpu/noise.h"
#include "cpu/regroup.h"
#include "cpu/row_arrays.h"
#include "cpu/vector_math.h"

namespace fastsde::cpu {
namespace {

template <class V>
FASTSDE_INLINE void copy(V* target, const V* source, int64_t count) {
    if (target != source) std::memcpy(target, source, count * sizeof(V));
}

// From one run of each argument to the next: 0 for an argument of width 1.
struct Strides {
    int a, b, c;
};

template <int Arity, class V, class Function>
FASTSDE_OUTLINE void apply(V* result, int64_t size, int64_t run, const V* a, const V* b, const V* c,
                           Strides strides, Function function) {
    for (V* const end = result + size; result < end; result += run) {
        for (int64_t i = 0; i < run; ++i)
            result[i] = function(a[i], Arity > 1 ? b[i] : V{}, Arity > 2 ? c[i] : V{});
        a += strides.a, b += strides.b, c += strides.c;
    }
}

template <class T>
class Interpreter {
    using V = Vector<T>;

  public:
    Interpreter(const Task& task, const Share& share, const Code& code, int64_t registers,
                Tile tile)
        : task_(task),
          share_(share),
          code_(code),
          tile_(tile),
          direction_(&code == task.backward ? -1 : 1),
          column_bytes_(tile.depth * (tile.columns_in_lanes ? sizeof(T) : sizeof(V))),
          bases_{reinterpret_cast<uintptr_t>(own(registers))},
          noise_(tile, task.seed) {
        execute(0, code.invariant_count, 0);
    }

    // `tape` is this step's part of it, and `next_tape` the next step's. Either may be null.
    void advance(int64_t step, V* tape, const V* next_tape) {
        bases_[1] = reinterpret_cast<uintptr_t>(tape);
        lookahead_.start_step();
        if (next_tape) lookahead_.want(next_tape, size_of(task_.tape_width) * sizeof(V));
        execute(code_.invariant_count, code_.instruction_count, step);
        for_states(
            [&](int, V* state, const State& s) { copy(state, at(s.next), size_of(s.width)); });
    }

    void read_states() {
        for_states([&](int i, V* state, const State& s) {
            load_rows(tile_, state, s.width, state_rows(i, s), s.width);
            spread_if_single(tile_, state, s.width);
        });
    }

    void write_states() {
        for_states([&](int i, V* state, const State& s) {
            store_rows(tile_, state, s.width, state_rows(i, s), s.width);
        });
    }

    // Copies the states to `stored`, or back from it.
    void checkpoint(V* stored, bool restore) {
        for_states([&](int, V* state, const State& s) {
            copy(restore ? state : stored, restore ? stored : state, size_of(s.width));
            stored += size_of(s.width);
        });
    }

  private:
    template <class Visit>
    void for_states(Visit visit) {
        for (int32_t i = 0; i < code_.state_count; ++i)
            visit(i, at(code_.states[i].place), code_.states[i]);
    }

    T* state_rows(int i, const State& state) const {
        return static_cast<T*>(task_.states[i]) + tile_.first_row * state.width;
    }

    // In vectors.
    int64_t size_of(int width) const { return int64_t{panels_of<T>(tile_, width)} * tile_.depth; }

    V* own(int64_t offset) const {
        return reinterpret_cast<V*>(static_cast<T*>(share_.space) + offset);
    }

    T* row_scratch() const { return reinterpret_cast<T*>(own(task_.row_scratch)); }

    // Without a branch, so kNowhere gives an address that means nothing.
    V* at(int32_t place) const {
        return reinterpret_cast<V*>(bases_[(place & kOnTape) != 0] +
                                    (place & (kOnTape - 1)) * column_bytes_);
    }

    V* at_or_null(int32_t place) const { return place == kNowhere ? nullptr : at(place); }

    T* rows_of(const Array& array, int64_t step) const {
        return static_cast<T*>(array.data) + step * array.step_stride +
               tile_.first_row * array.row_stride;
    }

    T* gradient_rows(const Operand& operand, int64_t step) const {
        return static_cast<T*>(operand.gradient) +
               (step * operand.rows + tile_.first_row) * operand.columns;
    }

    bool has_step(int64_t step) const { return step >= 0 && step < task_.steps; }

    void want_rows(const T* rows, int64_t width, int64_t stride) {
        lookahead_.want(rows, width * sizeof(T), stride * sizeof(T), tile_.rows);
    }

    FASTSDE_OUTLINE void execute(int32_t first, int32_t end, int64_t step) {
        const Instruction* const last = code_.instructions + end;
        for (const Instruction* next = code_.instructions + first; next < last; ++next) {
            V* const result = at(next->result);
            if (next->op < Op::constant) {
                pointwise(*next, result);
            } else {
                structural(*next, result, step);
                spread_if_single(tile_, result, next->width);
            }
        }
    }

    FASTSDE_INLINE void pointwise(const Instruction& instruction, V* result) {
        const auto& [first, second, third] = instruction.args;
        const auto& widths = instruction.arg_widths;
        const Strides strides{widths[0] == 1 ? 0 : tile_.depth, widths[1] == 1 ? 0 : tile_.depth,
                              widths[2] == 1 ? 0 : tile_.depth};
        const int64_t size = size_of(instruction.width);
        // With no argument to repeat, all the panels are one run.
        const int64_t run = strides.a && strides.b && strides.c ? size : tile_.depth;
        switch (instruction.op) {
#define FASTSDE_CASE(name, arity, expression)                                             \
    case Op::name:                                                                        \
        return apply<arity>(result, size, run, at(first), at(second), at(third), strides, \
                            [](V a, [[maybe_unused]] V b, [[maybe_unused]] V c)           \
                                FASTSDE_INLINE_LAMBDA -> V {                              \
                                    [[maybe_unused]] const V zero{}, one = splat<V>(1);   \
                                    return expression;                                    \
                                });
            FASTSDE_POINTWISE(FASTSDE_CASE)
#undef FASTSDE_CASE
            default:
                return;
        }
    }

    FASTSDE_INLINE void structural(const Instruction& instruction, V* result, int64_t step) {
        const int32_t* arrays = code_.details + instruction.detail;
        const int32_t* detail = arrays + instruction.array_count;
        const V* const x = at(instruction.args[0]);
        const int width = instruction.width, x_width = instruction.arg_widths[0];
        switch (instruction.op) {
            case Op::constant: {
                double number;
                std::memcpy(&number, detail, sizeof number);
                return fill(result, size_of(width), splat<V>(static_cast<T>(number)));
            }
            case Op::load: {
                const Array& table = task_.operands[arrays[0]].values;
                const T* rows = rows_of(table, detail[0] ? step : 0);
                const bool has_next = detail[0] && has_step(step + direction_);
                const T* next = has_next ? rows_of(table, step + direction_) : nullptr;
                if (!detail[1]) {
                    if (next) fetch_now(next, width * sizeof(T));
                    return repeat_row(tile_, result, width, rows);
                }
                if (next) want_rows(next, width, table.row_stride);
                return load_rows(tile_, result, width, rows, table.row_stride);
            }
            case Op::lookup:
                return lookup(result, width, arrays, instruction.array_count - 2, step);
            case Op::take: {
                const Array& table = task_.operands[arrays[0]].values;
                return take(tile_, result, width, x, rows_of(table, detail[0] ? step : 0),
                            table.row_stride, detail[2]);
            }
            case Op::row_matmul: {
                const Array& matrices = task_.operands[arrays[0]].values;
                return multiply_rows(tile_, result, width, x, x_width, rows_of(matrices, 0),
                                     matrices.row_stride, detail[0], row_scratch());
            }
            case Op::normal:
            case Op::uniform:
                return noise_.draw(result, width, instruction.op == Op::normal,
                                   task_.first_step + step, detail[0], lookahead_);
            case Op::matmul:
                return matmul(instruction, result, x, task_.operands[arrays[0]], detail);
            case Op::regroup:
                if (const V* const other = at_or_null(instruction.args[1]))
                    return sum_products(tile_.depth, result, width, x, other, detail);
                return regroup<T>(tile_, result, width, x, detail, detail + width + 1);
            case Op::emit:
                return emit(x, at(instruction.args[1]), x_width, step);
            case Op::collect:
                copy(result, x, size_of(width));
                return collect(result, width, detail[0], step);
            case Op::save:
                return copy(at(kOnTape + detail[0]), x, size_of(x_width));
            case Op::load_gradient: {
                const Operand& table = task_.operands[arrays[0]];
                const int64_t entry = detail[0] ? step : 0;
                if (detail[1])
                    return add_to_rows(tile_, x, x_width, gradient_rows(table, entry), x_width,
                                       T{1});
                V* const sums = own(table.sums.total) + entry * table.sums.stride;
                if (entry > 0) fetch_now(sums - table.sums.stride, x_width * sizeof(T));
                return add_column_sums<T>(tile_, x, x_width, sums);
            }
            case Op::take_gradient: {
                const Operand& table = task_.operands[arrays[0]];
                const int64_t entry = detail[0] ? step : 0;
                T* const sums =
                    detail[1]
                        ? gradient_rows(table, entry)
                        : reinterpret_cast<T*>(own(table.sums.total) + entry * table.sums.stride);
                return add_taken(tile_, x, x_width, at(instruction.args[1]), sums,
                                 detail[1] ? table.columns : 0, detail[2]);
            }
            case Op::row_matmul_gradient:
                return add_outer_products(
                    tile_, x, x_width, at(instruction.args[1]), instruction.arg_widths[1],
                    gradient_rows(task_.operands[arrays[0]], 0), row_scratch());
            case Op::lookup_gradient:
                return lookup_gradient(x, x_width, arrays, instruction.array_count - 2, step);
            case Op::weight_gradient:
                return OuterProducts<T>(task_.operands[arrays[0]], share_,
                                        share_.pending[arrays[0]])
                    .add(tile_, x, at(instruction.args[1]), lookahead_);
            default:
                return;  // `restore` is never encoded: the tape is read in place.
        }
    }

    FASTSDE_INLINE void matmul(const Instruction& instruction, V* result, const V* x,
                               const Operand& weight, const int32_t* detail) {
        const int outputs = instruction.width, inputs = instruction.arg_widths[0];
        const int depth = tile_.depth;
        const V* const packed =
            reinterpret_cast<const V*>(static_cast<const T*>(task_.shared_space) +
                                       weight.packed[tile_.columns_in_lanes != (detail[0] != 0)]);
        const V *addend = at_or_null(instruction.args[1]), *relu_output = at(instruction.args[2]);
        const auto epilogue = static_cast<Epilogue>(detail[1]);
        multiply(tile_.columns_in_lanes
                     ? Product<T>{x, depth, inputs, packed, vectors_for<T>(outputs), 1, inputs,
                                  result, addend, relu_output, 1, depth, epilogue}
                     : Product<T>{packed, outputs, inputs, x, depth, depth, 1, result, addend,
                                  relu_output, depth, 1, epilogue},
                 lookahead_);
    }

    int64_t knot(const int32_t* arrays, int64_t step) const {
        return static_cast<const int64_t*>(task_.operands[arrays[0]].values.data)[step];
    }

    const T* basis(const int32_t* arrays, int64_t step) const {
        return rows_of(task_.operands[arrays[1]].values, step);
    }

    FASTSDE_OUTLINE void lookup(V* result, int width, const int32_t* arrays, int terms,
                                int64_t step) {
        const int64_t here = knot(arrays, step);
        const int64_t next = has_step(step + direction_) ? knot(arrays, step + direction_) : here;
        const T* rows[kMaxLookupTerms];
        int64_t strides[kMaxLookupTerms];
        for (int term = 0; term < terms; ++term) {
            const Array& data = task_.operands[arrays[2 + term]].values;
            rows[term] = rows_of(data, here);
            strides[term] = data.row_stride;
        }
        // A spline's terms usually lie side by side, and share their cache lines.
        for (int first = 0, end; first < terms && next != here; first = end) {
            for (end = first + 1; end < terms && rows[end] == rows[end - 1] + width;) ++end;
            want_rows(rows_of(task_.operands[arrays[2 + first]].values, next),
                      (end - first) * width, strides[first]);
        }
        with_constant<kMaxLookupTerms>(terms, [&](auto constant) {
            combine_rows<T, constant>(tile_, result, width, rows, strides, basis(arrays, step));
        });
    }

    FASTSDE_OUTLINE void lookup_gradient(const V* x, int width, const int32_t* arrays, int terms,
                                         int64_t step) {
        for (int term = 0; term < terms; ++term) {
            const Operand& data = task_.operands[arrays[2 + term]];
            if (!data.gradient) continue;
            if (step > 0) want_rows(gradient_rows(data, knot(arrays, step - 1)), width, width);
            add_to_rows(tile_, x, width, gradient_rows(data, knot(arrays, step)), width,
                        basis(arrays, step)[term]);
        }
    }

    FASTSDE_OUTLINE void emit(const V* before, const V* after, int width, int64_t step) {
        const Array& trajectory = task_.trajectory;
        V* const blend = own(task_.output);
        for (int64_t output = task_.output_starts[step]; output < task_.output_starts[step + 1];
             ++output) {
            const T* weights = static_cast<const T*>(task_.output_weights) + 2 * output;
            const T earlier = weights[0], later = weights[1];
            for (int64_t i = 0, size = size_of(width); i < size; ++i)
                blend[i] = before[i] * earlier + after[i] * later;
            store_rows(tile_, blend, width, rows_of(trajectory, output + 1), trajectory.row_stride);
        }
        want_output(step + 1, width);
    }

    FASTSDE_OUTLINE void collect(V* result, int width, int side, int64_t step) {
        for (int64_t output = task_.output_starts[step]; output < task_.output_starts[step + 1];
             ++output) {
            const T weight = static_cast<const T*>(task_.output_weights)[2 * output + side];
            if (weight == 0) continue;
            add_scaled_rows(tile_, result, width, rows_of(task_.trajectory, output + 1),
                            task_.trajectory.row_stride, weight);
        }
        if (side == 1) want_output(step - 1, width);
    }

    void want_output(int64_t step, int width) {
        if (!has_step(step) || task_.output_starts[step] == task_.output_starts[step + 1]) return;
        want_rows(rows_of(task_.trajectory, task_.output_starts[step] + 1), width,
                  task_.trajectory.row_stride);
    }

    const Task& task_;
    const Share& share_;
    const Code& code_;
    const Tile tile_;
    const int direction_;
    const uintptr_t column_bytes_;
    // Of the registers, and of this step's tape.
    uintptr_t bases_[2];
    const Noise<T> noise_;
    Lookahead lookahead_;
};

}  // namespace
}  // namespace fastsde::cpu
