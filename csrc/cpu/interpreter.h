// Runs a program's instructions on one tile.
#pragma once

#include "cpu/kernel.h"
#include "cpu/matmul.h"
#include "cpu/noise.h"
#include "cpu/vector_math.h"

namespace fastsde::cpu {
namespace {

template <class T>
OuterProducts<T> outer_products(const Task& task, const Share& share, int32_t array) {
    const Operand& weight = task.operands[array];
    T* const space = static_cast<T*>(share.space);
    return {reinterpret_cast<Vector<T>*>(space + weight.partial_sum),
            static_cast<int>(weight.rows),
            static_cast<int>(weight.columns),
            space + weight.pending_left,
            reinterpret_cast<Vector<T>*>(space + weight.pending_right),
            share.pending[array]};
}

template <class V>
FASTSDE_INLINE void copy(V* target, const V* source, int count) {
    if (target != source) std::memcpy(target, source, count * sizeof(V));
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
          registers_(reinterpret_cast<V*>(static_cast<T*>(share.space) + registers)) {
        for (int32_t i = 0; i < code.invariant_count; ++i) execute(code.instructions[i], 0);
    }

    // `tape` is this step's part of it. The next step's, if given, is fetched a little at a time.
    void advance(int64_t step, V* tape, const V* next_tape = nullptr) {
        tape_ = tape;
        const int64_t lines = next_tape ? task_.tape_width * tile_.vectors * kVectorBytes / 64 : 0;
        const int64_t lines_each =
            1 + lines / (code_.instruction_count + 1 - code_.invariant_count);
        int64_t line = 0;
        for (int32_t i = code_.invariant_count; i < code_.instruction_count; ++i) {
            for (int64_t n = 0; n < lines_each && line < lines; ++n, ++line) {
                __builtin_prefetch(reinterpret_cast<const char*>(next_tape) + 64 * line, 0, 2);
            }
            execute(code_.instructions[i], step);
        }
        for_states([&](int, V* state, const State& s) {
            copy(state, at(s.next), s.width * tile_.vectors);
        });
    }

    void read_states() {
        for_states([&](int i, V* state, const State& s) {
            load_rows(tile_, state, s.width, state_rows(i, s), s.width);
        });
    }

    void write_states() {
        for_states([&](int i, V* state, const State& s) {
            store_rows(tile_, s.width, state_rows(i, s), s.width,
                       [=](int vector) { return state[vector]; });
        });
    }

    // Copies the states to checkpoint number `number` of the task's memory, or back from it.
    void checkpoint(int64_t number, bool restore) {
        int64_t columns = 0;
        for_states([&](int, V*, const State& s) { columns += s.width; });
        V* stored = static_cast<V*>(task_.memory) + number * columns * tile_.vectors;
        for_states([&](int, V* state, const State& s) {
            copy(restore ? state : stored, restore ? stored : state, s.width * tile_.vectors);
            stored += s.width * tile_.vectors;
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

    V* at(int32_t place) const {
        if (place == kNowhere) return nullptr;
        return (place >= kOnTape ? tape_ : registers_) +
               int64_t{place & (kOnTape - 1)} * tile_.vectors;
    }

    T* rows_of(const Array& array, int64_t step) const {
        return static_cast<T*>(array.data) + step * array.step_stride +
               tile_.first_row * array.row_stride;
    }

    T* gradient_rows(const Operand& operand, int64_t step) const {
        return static_cast<T*>(operand.gradient) +
               (step * operand.rows + tile_.first_row) * operand.columns;
    }

    void execute(const Instruction& instruction, int64_t step) {
        const int32_t* arrays = code_.details + instruction.detail;
        const int32_t* detail = arrays + instruction.array_count;
        V* const result = at(instruction.result);
        const V* const x = at(instruction.args[0]);
        const int width = instruction.width, x_width = instruction.arg_widths[0];
        switch (instruction.op) {
#define FASTSDE_CASE(name, arity, expression)                                               \
    case Op::name:                                                                          \
        return pointwise<arity>(instruction,                                                \
                                [](V a, [[maybe_unused]] V b, [[maybe_unused]] V c)         \
                                    FASTSDE_INLINE_LAMBDA -> V {                            \
                                        [[maybe_unused]] const V zero{}, one = splat<V>(1); \
                                        return expression;                                  \
                                    });
            FASTSDE_POINTWISE(FASTSDE_CASE)
#undef FASTSDE_CASE
            case Op::constant: {
                double number;
                std::memcpy(&number, detail, sizeof number);
                return broadcast(result, width, [=](int) { return static_cast<T>(number); });
            }
            case Op::load: {
                const Array& table = task_.operands[arrays[0]].values;
                const T* rows = rows_of(table, detail[0] ? step : 0);
                if (detail[1]) return load_rows(tile_, result, width, rows, table.row_stride);
                return broadcast(result, width, [=](int column) { return rows[column]; });
            }
            case Op::lookup:
                return lookup(result, width, arrays, instruction.array_count - 2, step);
            case Op::normal:
                return draw<T, true>(tile_, result, width, counter(step, detail[0]));
            case Op::uniform:
                return draw<T, false>(tile_, result, width, counter(step, detail[0]));
            case Op::matmul: {
                const T* packed = static_cast<const T*>(task_.shared_space) +
                                  task_.operands[arrays[0]].packed[detail[0]];
                const Product<T> product{result,
                                         x,
                                         packed,
                                         width,
                                         x_width,
                                         at(instruction.args[1]),
                                         at(instruction.args[2]),
                                         static_cast<Epilogue>(detail[1])};
                return tile_.vectors == 2 ? multiply<T, 2>(product) : multiply<T, 1>(product);
            }
            case Op::regroup:
                return regroup(result, width, x, detail, detail + width + 1);
            case Op::emit:
                return emit(x, at(instruction.args[1]), x_width, step);
            case Op::collect:
                copy(result, x, width * tile_.vectors);
                return collect(result, width, detail[0], step);
            case Op::save:
                return copy(at(kOnTape + detail[0]), x, x_width * tile_.vectors);
            case Op::restore:
                return;  // Never encoded: the tape is read in place.
            case Op::load_gradient: {
                const Operand& table = task_.operands[arrays[0]];
                const int64_t entry = detail[0] ? step : 0;
                if (detail[1])
                    return add_to_rows(tile_, x, x_width, gradient_rows(table, entry), x_width,
                                       T{1});
                T* sums = static_cast<T*>(share_.space) + table.partial_sum +
                          entry * table.partial_stride;
                return add_column_sums(tile_, x, x_width, sums);
            }
            case Op::lookup_gradient:
                for (int term = 0; term + 2 < instruction.array_count; ++term) {
                    const Operand& data = task_.operands[arrays[2 + term]];
                    if (!data.gradient) continue;
                    add_to_rows(tile_, x, x_width, gradient_rows(data, knot(arrays, step)), x_width,
                                basis(arrays, step)[term]);
                }
                return;
            case Op::weight_gradient:
                return outer_products<T>(task_, share_, arrays[0])
                    .add(tile_, x, at(instruction.args[1]));
        }
    }

    template <int Arity, class Function>
    FASTSDE_OUTLINE void pointwise(const Instruction& instruction, Function function) {
        V* const result = at(instruction.result);
        const V* args[3];
        // An argument of width 1 keeps only the part of the index that picks a vector of rows.
        int masks[3];
        for (int i = 0; i < 3; ++i) {
            args[i] = at(instruction.args[i < Arity ? i : 0]);
            masks[i] = Arity > 1 && instruction.arg_widths[i < Arity ? i : 0] == 1
                           ? tile_.vectors - 1
                           : -1;
        }
        const int64_t count = instruction.width * tile_.vectors;
        const auto loop = [&](int64_t first, int64_t second, int64_t third) FASTSDE_INLINE_LAMBDA {
            const V *a = args[0], *b = args[1], *c = args[2];
            _Pragma("GCC unroll 2") for (int64_t i = 0; i < count; ++i) {
                result[i] = function(a[i & first], b[i & second], c[i & third]);
            }
        };
        // With constant masks, the common case has no index arithmetic left.
        if (Arity == 1 || (masks[0] & masks[1] & masks[2]) == -1) return loop(-1, -1, -1);
        loop(masks[0], masks[1], masks[2]);
    }

    template <class Get>
    FASTSDE_OUTLINE void broadcast(V* result, int width, Get get) const {
        const int vectors = tile_.vectors;
        for (int column = 0; column < width; ++column, result += vectors) {
            result[0] = result[vectors - 1] = splat<V>(get(column));
        }
    }

    NoiseCounter counter(int64_t step, int32_t stream) const {
        return {task_.seed, static_cast<uint64_t>(task_.first_step + step),
                static_cast<uint64_t>(stream)};
    }

    int64_t knot(const int32_t* arrays, int64_t step) const {
        return static_cast<const int64_t*>(task_.operands[arrays[0]].values.data)[step];
    }

    const T* basis(const int32_t* arrays, int64_t step) const {
        return rows_of(task_.operands[arrays[1]].values, step);
    }

    void lookup(V* result, int width, const int32_t* arrays, int terms, int64_t step) const {
        const int64_t next = &code_ == task_.backward ? step - 1 : step + 1;
        const int64_t here = knot(arrays, step);
        const int64_t stride = next >= 0 && next < task_.steps ? knot(arrays, next) - here : 0;
        const T* rows[kMaxLookupTerms];
        int64_t strides[kMaxLookupTerms], ahead[kMaxLookupTerms];
        for (int term = 0; term < terms; ++term) {
            const Array& data = task_.operands[arrays[2 + term]].values;
            rows[term] = rows_of(data, here);
            strides[term] = data.row_stride;
            ahead[term] = stride * data.step_stride;
        }
        with_constant<kMaxLookupTerms>(terms, [&](auto constant) {
            combine_rows<T, constant>(tile_, result, width, rows, strides, ahead,
                                      basis(arrays, step));
        });
    }

    FASTSDE_OUTLINE void regroup(V* result, int width, const V* x, const int32_t* starts,
                                 const int32_t* sources) const {
        const int vectors = tile_.vectors;
        for (int column = 0; column < width; ++column, result += vectors) {
            V first{}, last{};
            for (int32_t i = starts[column]; i < starts[column + 1]; ++i) {
                first += x[sources[i] * vectors];
                last += x[sources[i] * vectors + vectors - 1];
            }
            result[0] = first;
            result[vectors - 1] = last;
        }
    }

    FASTSDE_OUTLINE void emit(const V* before, const V* after, int width, int64_t step) const {
        for (int64_t output = task_.output_starts[step]; output < task_.output_starts[step + 1];
             ++output) {
            const T* weights = static_cast<const T*>(task_.output_weights) + 2 * output;
            const T earlier = weights[0], later = weights[1];
            store_rows(tile_, width, rows_of(task_.trajectory, output + 1),
                       task_.trajectory.row_stride,
                       [=](int i) { return before[i] * earlier + after[i] * later; });
        }
    }

    void collect(V* result, int width, int side, int64_t step) const {
        for (int64_t output = task_.output_starts[step]; output < task_.output_starts[step + 1];
             ++output) {
            const T weight = static_cast<const T*>(task_.output_weights)[2 * output + side];
            if (weight == 0) continue;
            add_scaled_rows(tile_, result, width, rows_of(task_.trajectory, output + 1),
                            task_.trajectory.row_stride, weight);
        }
    }

    const Task& task_;
    const Share& share_;
    const Code& code_;
    const Tile tile_;
    V* const registers_;
    V* tape_ = nullptr;
};

}  // namespace
}  // namespace fastsde::cpu
