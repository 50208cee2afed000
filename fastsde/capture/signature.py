"""What of a trace decides its compiled step, with the batch size and the grid left out."""

from typing import Any, NamedTuple

import torch

from fastsde.cache import Key
from fastsde.capture import spelling
from fastsde.capture.trace import Call, Depends, Trace, Value, ancestors, leaves, substitute
from fastsde.program.indexing import LOOKUPS
from fastsde.program.moves import MOVES

# Their results have the same shape, values and gradients under vmap as one call at a time.
BATCHABLE = frozenset(
    """reshape expand convert fill tensor wrap linear matmul addmm einsum outer sum mean
    cumsum softmax log_softmax logsumexp layer_norm bucketize searchsorted diag""".split()  # noqa: SIM905
).union(MOVES)


class Signature(NamedTuple):
    key: Key
    # The tensors and numbers that the compiled step reads, in the order in which it takes them.
    inputs: list[Value]
    # Indices, whose values are part of the step.
    settled: list[Value]
    # Functions of t whose shapes Python may have read, and that must be checked at each step.
    irregular: list[Value]
    # Constants that may be one row repeated, and are rebuilt from that row.
    repeated: frozenset[Value]
    reads_time: bool
    # The constants and tables from which the values that Python reads are computed.
    read_by_python: list[Value]


def sign(trace: Trace) -> Signature:
    batch = trace.inputs[1].shape[0]
    repeated: set[Value] = set()
    for value in trace.values:
        assert value.call is not None
        if not value.depends and value.shape[:1] == (batch,) and batch > 1:
            rows = [v for v in value.call.inputs() if v.shape[:1] == (batch,)]
            is_source = value.call.name in ("expand", "fill")
            if (is_source and not any(len(v.shape) == len(value.shape) for v in rows)) or any(
                v in repeated for v in rows
            ):
                repeated.add(value)
    irregular = [v for v in trace.values if v.depends == Depends.TIME and _may_change_shape(v)]

    live = {*trace.results, *irregular, *(v for v in trace.values if v.depends == Depends.STATE)}
    computed = []
    for value in reversed(trace.values):
        if value in live and (value.depends or value in repeated):
            assert value.call is not None
            computed.append(value)
            live.update(value.call.inputs())
    computed.reverse()

    numbers = {value: position for position, value in enumerate(trace.inputs)}
    inputs: list[Value] = []
    settled: list[Value] = []
    # The lengths of stored series only have to be equal where they were.
    lengths: dict[int, int] = {}

    def plain(item: Any, free_axis: int | None = None) -> Any:
        if isinstance(item, Value):
            if item not in numbers:
                numbers[item] = len(numbers)
                inputs.extend([item] * (item.call is None or not item.depends))
            shape: list[Any] = list(item.shape)
            if free_axis is not None:
                shape[free_axis] = f"length {lengths.setdefault(shape[free_axis], len(lengths))}"
            is_given = item not in trace.inputs and (item.call is None or not item.depends)
            kind = (item.depends, item.dtype, item.device, item.is_number, item.is_zero)
            return (Value, numbers[item], plain(shape), *kind, is_given and item.requires_grad)
        if isinstance(item, slice):
            return (slice, *map(plain, (item.start, item.stop, item.step)))
        if isinstance(item, list | tuple):
            return (type(item), *map(plain, item))
        return "batch" if type(item) is int and item == batch > 1 else (type(item), repr(item))

    parts = [plain(trace.inputs), trace.grad_enabled]
    for value in computed:
        call = value.call
        assert call is not None
        first = [plain(call.args[0], _free_axis(call, 0))] if call.args else []
        rest = [plain(arg, _free_axis(call, i)) for i, arg in enumerate(call.args[1:], 1)]
        keywords = plain(list(call.kwargs.items()))
        parts.append((call.name, call.function, call.grad_enabled, *first, *rest, keywords))
        parts.append((plain(value), value.output))
        if value.depends == Depends.STATE and call.name in MOVES and not _reads_table(call):
            settled += [v for v in call.inputs() if not v.depends and _is_index(v)]
    parts.append(plain(trace.results))
    reads_time = any(value.depends for call in trace.escapes for value in call.inputs())
    sources = ancestors(value for call in trace.escapes for value in call.inputs())
    read = [v for v in sources if v not in trace.inputs and not (v.depends and v.call)]
    key = Key(tuple(parts))
    return Signature(key, inputs, settled, irregular, frozenset(repeated), reads_time, read)


def stepped_axis(call: Call) -> tuple[Value, int, tuple[Any, ...]] | None:
    """For constant[..., i(t), ...]: i, the axis that it indexes, and the rest of the index."""
    if call.name != "getitem" or call.args[0].depends:
        return None
    parts = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
    tensors = [value for value in leaves(parts) if value.depends or not value.is_number]
    if len(tensors) != 1 or tensors[0].depends != Depends.TIME or tensors[0].shape != ():
        return None
    (index,) = tensors
    others = [part for part in parts if part is not index]
    if index.dtype not in (torch.int64, torch.int32) or len(others) != len(parts) - 1:
        return None
    if not all(part is Ellipsis or type(part) in (int, slice, Value) for part in others):
        return None
    position = next(i for i, part in enumerate(parts) if part is index)
    is_from_end = any(part is Ellipsis for part in parts[:position])
    return index, position - len(parts) if is_from_end else position, tuple(others)


def looks_up(call: Call) -> bool:
    """Whether the call searches or indexes at a place that depends on the state."""
    if call.name not in LOOKUPS:
        return False
    indices = leaves((call.args[call.name in MOVES :], call.kwargs))
    is_mask = call.name in MOVES and any(v.dtype in (torch.bool, torch.uint8) for v in indices)
    return not is_mask and any(value.depends == Depends.STATE for value in indices)


def _reads_table(call: Call) -> bool:
    return looks_up(call) and all(v.depends != Depends.STATE for v in leaves(call.args[:1]))


def is_zero(value: Value, tensor: Any) -> bool:
    """Whether a result is a constant zero, for which no noise need be drawn."""
    if value.depends or value.requires_grad:
        return False
    if value.call and value.call.name == "fill":
        return getattr(value.call.args[0], "is_zero", value.call.args[0] == 0)
    # On a GPU, looking would cost a synchronisation.
    return tensor.is_cpu and not tensor[(0,) * tensor.dim()] and not tensor.any()


def _free_axis(call: Call, position: int) -> int | None:
    """The axis of this argument that runs over knots, if it is a stored series or its times."""
    argument = call.args[position]
    if not isinstance(argument, Value) or argument.depends:
        return None
    if (call.name, position) in (("searchsorted", 0), ("bucketize", 1)):
        # A search by the state is unrolled for one length.
        return None if looks_up(call) else -1
    stepped = stepped_axis(call) if position == 0 else None
    return stepped and stepped[1]


def _is_index(value: Value) -> bool:
    return not (value.dtype.is_floating_point or value.is_number)


def _may_change_shape(value: Value) -> bool:
    call = value.call
    assert call is not None
    if spelling.is_pointwise(call.name):
        return value.output is not None
    if call.name not in BATCHABLE:
        return True
    options = leaves((call.args[1:], call.kwargs))
    if call.name in ("getitem", "setitem"):
        in_slices: list[Value] = []
        substitute(call.args[1], slice, lambda part: in_slices.extend(leaves(part)))
        masks = [v for v in leaves(call.args[1]) if v.dtype in (torch.bool, torch.uint8)]
        options = in_slices + masks
    elif call.name in ("bucketize", "searchsorted", "gather", "index_select"):
        return False
    return any(v.depends and not v.dtype.is_floating_point for v in options)
