// A program as kernels/cpu.py writes it.
#pragma once

#include <cstdint>

#include "shared/operations.h"

namespace fastsde {

#define FASTSDE_ENUMERATOR(name, ...) name,
enum class Op : int32_t {
    FASTSDE_POINTWISE(FASTSDE_ENUMERATOR) FASTSDE_STRUCTURAL(FASTSDE_ENUMERATOR)
};
#undef FASTSDE_ENUMERATOR

#define FASTSDE_NAME(name, ...) #name,
constexpr const char* kOpNames[] = {FASTSDE_POINTWISE(FASTSDE_NAME)
                                        FASTSDE_STRUCTURAL(FASTSDE_NAME)};
#undef FASTSDE_NAME

// A place is the first column of a value in the registers, or kOnTape + its column on the tape.
constexpr int32_t kNowhere = -1;
constexpr int32_t kOnTape = 1 << 30;

constexpr int kMaxLookupTerms = 4;

enum class Epilogue : int32_t { none, relu, relu_slope };

// Code::details holds, from `detail` on, `array_count` array numbers and then:
//   constant             the two halves of a double
//   load, load_gradient  per_step, per_row
//   take, take_gradient  per_step, per_row, length
//   row_matmul           transposed
//   normal, uniform      stream
//   matmul               transposed, Epilogue. args are x, an addend and relu_slope's first
//                        argument; the last two may be kNowhere, or share the result's place.
//   regroup              width + 1 offsets into the source columns, which follow. With two args,
//                        and rows in the lanes, they are pairs whose products are summed.
//   collect              side
//   save, restore        tape column
struct Instruction {
    Op op;
    int32_t width;
    int32_t result;
    int32_t args[3];
    int32_t arg_widths[3];
    int32_t array_count;
    int32_t detail;
};

// After each step, the value at `next` is copied to `place`.
struct State {
    int32_t place;
    int32_t width;
    int32_t next;
};

struct Code {
    const Instruction* instructions;
    const int32_t* details;
    const State* states;
    int32_t instruction_count;
    int32_t state_count;
    // The first instructions give the same values at every step, and run once before the loop.
    int32_t invariant_count;
    int32_t register_columns;
};

// A tensor read as (steps, rows, columns). Strides are in elements, and zero where it is shared.
struct Array {
    void* data;
    int64_t step_stride;
    int64_t row_stride;
};

}  // namespace fastsde
