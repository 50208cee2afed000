// fastsde._cuda. Python has checked the tensors and laid out the work space.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "cuda/engine.h"

namespace py = pybind11;

namespace fastsde::cuda {
namespace {

static_assert(sizeof(Command) == 48 && sizeof(Array) == 24 && sizeof(Weight) == 20,
              "cuda_lowering.py writes these structs.");

// The fields of Task that depend only on the program and the shape of a block.
Task make_task(int arrays_offset, int resident_bytes, int weight_count, int loop, int epilogue,
               int feed, int command_count, int register_columns, int inbox_columns, int lanes,
               int groups, int rows_per_thread, int feeder_warps) {
    Task task{};
    task.arrays_offset = arrays_offset;
    task.resident_bytes = resident_bytes;
    task.weight_count = weight_count;
    task.loop = loop;
    task.epilogue = epilogue;
    task.feed = feed;
    task.command_count = command_count;
    task.register_columns = register_columns;
    task.inbox_columns = inbox_columns;
    task.lanes = lanes;
    task.groups = groups;
    task.rows_per_thread = rows_per_thread;
    task.feeder_warps = feeder_warps;
    return task;
}

void run_task(Task task, std::string_view description, intptr_t tables, intptr_t image,
              int element_size, int shared_bytes, int64_t batch, int start, int stop, bool reverse,
              int segment, int64_t first_step, intptr_t output_starts, intptr_t output_weights,
              intptr_t seed, int device, uintptr_t stream) {
    task.tables = reinterpret_cast<const int32_t*>(tables);
    task.image = reinterpret_cast<char*>(image);
    task.batch = batch;
    task.start = start;
    task.stop = stop;
    task.reverse = reverse;
    task.segment = segment;
    task.first_step = first_step;
    task.output_starts = reinterpret_cast<const int64_t*>(output_starts);
    task.output_weights = reinterpret_cast<const void*>(output_weights);
    task.seed = reinterpret_cast<const uint64_t*>(seed);
    const py::gil_scoped_release no_gil;
    run({task, description, element_size, shared_bytes, device, reinterpret_cast<void*>(stream)});
}

}  // namespace
}  // namespace fastsde::cuda

PYBIND11_MODULE(_cuda, module) {
    using namespace fastsde;
    using namespace pybind11::literals;

    module.attr("opcodes") = std::vector<std::string>(std::begin(kOpNames), std::end(kOpNames));
    module.def("open_card", [](int device) {
        const cuda::Card card = cuda::open_card(device);
        return py::make_tuple(card.multiprocessors, card.shared_bytes);
    });
    module.def("jump", [](std::string_view step, int device, uintptr_t stream) {
        const py::gil_scoped_release no_gil;
        cuda::run_jump(JumpStep::unpack(step), device, reinterpret_cast<void*>(stream));
    });
    py::class_<cuda::Task>(module, "Task", py::module_local())
        .def(py::init(&cuda::make_task), "arrays_offset"_a, "resident_bytes"_a, "weight_count"_a,
             "loop"_a, "epilogue"_a, "feed"_a, "command_count"_a, "register_columns"_a,
             "inbox_columns"_a, "lanes"_a, "groups"_a, "rows_per_thread"_a, "feeder_warps"_a);
    module.def("run", &cuda::run_task, "task"_a, "description"_a, "tables"_a, "image"_a,
               "element_size"_a, "shared_bytes"_a, "batch"_a, "start"_a, "stop"_a, "reverse"_a,
               "segment"_a, "first_step"_a, "output_starts"_a, "output_weights"_a, "seed"_a,
               "device"_a, "stream"_a);
}
