// fastsde._cpu. Python has checked the tensors; this takes their addresses and sizes.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdlib>
#include <string>

#include "cpu/engine.h"
#include "shared/owned_code.h"

namespace py = pybind11;

namespace fastsde::cpu {
namespace {

Threads threads_of(int count, uintptr_t openmp) {
    return {count, reinterpret_cast<OpenMpEntry>(openmp)};
}

bool has_signal() {
    const py::gil_scoped_acquire gil;
    return PyErr_CheckSignals() != 0;
}

void call_solve(std::string_view set, int threads, uintptr_t openmp, const OwnedCode* forward,
                const OwnedCode* backward, const std::vector<int64_t>& job) {
    bool finished;
    {
        const py::gil_scoped_release no_gil;
        finished = solve(instruction_set(set), threads_of(threads, openmp),
                         forward ? &forward->code() : nullptr,
                         backward ? &backward->code() : nullptr, job, has_signal);
    }
    if (!finished) throw py::error_already_set();
}

void call_jump(std::string_view set, int threads, uintptr_t openmp, std::string_view step) {
    const py::gil_scoped_release no_gil;
    jump(instruction_set(set), threads_of(threads, openmp), JumpStep::unpack(step));
}

double call_spin(std::string_view set, int threads, uintptr_t openmp, int64_t rounds) {
    const py::gil_scoped_release no_gil;
    return spin(instruction_set(set), threads_of(threads, openmp), rounds);
}

}  // namespace
}  // namespace fastsde::cpu

PYBIND11_MODULE(_cpu, module) {
    using namespace fastsde;
    using Integers = const std::vector<int32_t>&;

    module.attr("opcodes") = std::vector<std::string>(std::begin(kOpNames), std::end(kOpNames));
    py::dict vector_bytes;
    for (const cpu::InstructionSet* set : cpu::instruction_sets()) {
        vector_bytes[set->name] = set->float32.lanes * set->float32.element_size;
    }
    module.attr("vector_bytes") = vector_bytes;

    py::class_<OwnedCode>(module, "Code", py::module_local())
        .def(py::init<Integers, Integers, Integers, int32_t, int32_t>());
    // os.environ takes as long to say that a variable is not set as the engine takes for a step.
    module.def("chosen_set", [] { return std::getenv("FASTSDE_ISA"); });
    module.def("solve", &cpu::call_solve);
    module.def("jump", &cpu::call_jump);
    module.def("spin", &cpu::call_spin);
}
