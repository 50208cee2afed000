// fastsde._cpu. Python has checked the tensors; this takes their addresses and sizes.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <tuple>

#include "cpu/engine.h"
#include "cpu/jump.h"
#include "shared/owned_code.h"

namespace py = pybind11;

namespace fastsde::cpu {
namespace {

// Address, shape, strides, the gradient's address.
using Described = std::tuple<int64_t, std::vector<int64_t>, std::vector<int64_t>, int64_t>;

void* pointer(int64_t address) { return reinterpret_cast<void*>(static_cast<intptr_t>(address)); }

Operand as_operand(const Described& tensor) {
    const auto& [address, shape, strides, gradient] = tensor;
    // Counted from the last axis. One that is missing, or of size 1, is shared.
    const auto size = [&sizes = shape](size_t axis) {
        return axis < sizes.size() ? sizes.rbegin()[axis] : 1;
    };
    const auto stride = [&, &all = strides](size_t axis) {
        return size(axis) == 1 ? 0 : all.rbegin()[axis];
    };
    Operand operand{};
    operand.values = {pointer(address), stride(2), stride(1)};
    operand.steps = size(2);
    operand.rows = size(1);
    operand.columns = size(0);
    operand.gradient = pointer(gradient);
    return operand;
}

const Kernel& find_kernel(const std::string& instruction_set, int element_size) {
    for (const InstructionSet* candidate : instruction_sets()) {
        if (instruction_set == candidate->name)
            return element_size == 4 ? candidate->float32 : candidate->float64;
    }
    throw py::value_error("This processor cannot run " + instruction_set + ".");
}

void run_task(const std::string& instruction_set, int element_size, int threads,
              const OwnedCode* forward, const OwnedCode* backward,
              const std::vector<Described>& arrays, const std::vector<int64_t>& states,
              const Described& trajectory, int64_t memory, bool keeps_tape, int64_t tape_width,
              int64_t segment, int64_t tile_rows, int64_t steps, int64_t first_step,
              int64_t output_starts, int64_t output_weights, int64_t seed,
              const py::function& allocate) {
    std::vector<Operand> operands;
    for (const Described& array : arrays) operands.push_back(as_operand(array));
    std::vector<void*> state_pointers;
    for (const int64_t address : states) state_pointers.push_back(pointer(address));

    Task task{};
    task.forward = forward ? &forward->code() : nullptr;
    task.backward = backward ? &backward->code() : nullptr;
    task.operands = operands.data();
    task.operand_count = static_cast<int32_t>(operands.size());
    task.states = state_pointers.data();
    task.trajectory = as_operand(trajectory).values;
    task.memory = pointer(memory);
    task.keeps_tape = keeps_tape;
    task.tape_width = tape_width;
    task.segment = segment;
    task.batch = as_operand(trajectory).rows;
    task.tile_rows = tile_rows;
    task.steps = steps;
    task.first_step = first_step;
    task.output_starts = static_cast<const int64_t*>(pointer(output_starts));
    task.output_weights = pointer(output_weights);
    task.seed = *static_cast<const uint64_t*>(pointer(seed));

    py::object work_space;
    const Host host{threads,
                    [&](int64_t bytes) {
                        const py::gil_scoped_acquire gil;
                        work_space = allocate(bytes);
                        return pointer(work_space.attr("data_ptr")().cast<int64_t>());
                    },
                    [] {
                        const py::gil_scoped_acquire gil;
                        return PyErr_CheckSignals() != 0;
                    }};
    const Kernel& kernel = find_kernel(instruction_set, element_size);
    bool finished;
    {
        const py::gil_scoped_release no_gil;
        finished = run(kernel, task, host);
    }
    if (!finished) throw py::error_already_set();
}

}  // namespace
}  // namespace fastsde::cpu

PYBIND11_MODULE(_cpu, module) {
    using namespace fastsde;
    using namespace pybind11::literals;
    using Integers = const std::vector<int32_t>&;

    module.attr("opcodes") = std::vector<std::string>(std::begin(kOpNames), std::end(kOpNames));
    py::dict vector_bytes;
    for (const cpu::InstructionSet* set : cpu::instruction_sets()) {
        vector_bytes[set->name] = set->float32.lanes * set->float32.element_size;
    }
    module.attr("vector_bytes") = vector_bytes;

    py::class_<OwnedCode>(module, "Code", py::module_local())
        .def(py::init<Integers, Integers, Integers, int32_t, int32_t>());
    module.def("jump", [](std::string_view step, std::string_view instruction_set, int threads) {
        const py::gil_scoped_release no_gil;
        cpu::run_jump(JumpStep::unpack(step), instruction_set, threads);
    });
    module.def("prefer_huge_pages", [](int64_t address, int64_t bytes) {
        cpu::prefer_huge_pages(cpu::pointer(address), bytes);
    });
    module.def("run", &cpu::run_task, "instruction_set"_a, "element_size"_a, "threads"_a,
               "forward"_a, "backward"_a, "arrays"_a, "states"_a, "trajectory"_a, "memory"_a,
               "keeps_tape"_a, "tape_width"_a, "segment"_a, "tile_rows"_a, "steps"_a,
               "first_step"_a, "output_starts"_a, "output_weights"_a, "seed"_a, "allocate"_a);
}
