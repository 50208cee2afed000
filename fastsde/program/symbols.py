"""Symbols: stand-ins for (batch, width) tensors that write a step program as they are used.

Whatever does not depend on the state never reaches the program. It stays a `Table`, computed by
ordinary PyTorch for all steps at once, unless it would differ by both step and row.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastsde.device_tables import moved
from fastsde.program.derivatives import pull_back
from fastsde.program.functions import ELEMENTWISE
from fastsde.program.graph import Arithmetic, Graph, Node, Program, Value
from fastsde.program.operations import MAX_LOOKUP_TERMS, POINTWISE, Sources
from fastsde.program.prologue import as_one_call
from fastsde.program.regrouping import regrouper

BROWNIAN_STREAM, LEVY_AREA_STREAM, FIRST_FREE_STREAM = range(3)

T = TypeVar("T")


class Tracer:
    """One step program in the making, and the tensors that it reads."""

    def __init__(self, dtype: torch.dtype, device: torch.device, batch: int = 0) -> None:
        self.dtype = dtype
        self.device = device
        # Only a mean over all rows needs it.
        self.batch = batch
        self.graph = Graph()
        self._arrays: list[Tensor] = []
        self._memo: dict[tuple[Any, ...], tuple[Tensor, Any]] = {}
        self._streams = itertools.count(FIRST_FREE_STREAM)

    def state(self, width: int) -> Symbol:
        return Computed(self, self.graph.state(width))

    def draw(self, op: str, width: int, stream: int | None = None) -> Symbol:
        stream = next(self._streams) if stream is None else stream
        return Computed(self, self.graph.add(op, width, detail=(stream,)))

    def table(self, tensor: Tensor, per_step: bool = False, per_row: bool = False) -> Table:
        """`tensor` broadcasts to (steps, batch, width), with full size where a flag is set."""
        return Table(self, self.cast(tensor), per_step, per_row)

    def number(self, number: float) -> Table:
        """Unlike a Literal, it is read at each solve, so another value needs no other program."""
        table = self.table(torch.full((1,), number, dtype=self.dtype, device=self.device))
        table.is_number = True
        return table

    def lookup(self, index: Tensor, basis: Tensor, data: Sequence[Tensor]) -> Symbol:
        """index is (steps,), basis (steps, 1, terms) and each term's data (knots, batch, width)."""
        return Lookup(self, index, self.cast(basis), [self.cast(term) for term in data])

    def lift(self, x: Symbol | Tensor | float) -> Symbol:
        """Schemes compute with times as tensors: one number, (steps,) or (steps, rows)."""
        if isinstance(x, Symbol):
            return x
        if not isinstance(x, Tensor):
            return Literal(self, x)
        if x.dim() == 2:
            return self.once(x, "times", lambda: self.table(x[..., None], True, True))
        return self.once(x, "times", lambda: self.table(x.reshape(-1, 1, 1), per_step=x.dim() > 0))

    def cast(self, tensor: Tensor) -> Tensor:
        """Also brings a function of t from the CPU, where the caller's times may be."""
        if tensor.dtype == self.dtype and (tensor.device == self.device or not tensor.is_cpu):
            return tensor
        device = self.device if tensor.is_cpu else tensor.device
        return self.once(tensor, "cast", lambda: moved(tensor, device, self.dtype))

    def array(self, tensor: Tensor, role: Any) -> int:
        def register() -> int:
            if tensor.device != self.device:
                raise ValueError(
                    f"The SDE uses a tensor on {tensor.device}, but y0 is on {self.device}."
                )
            self._arrays.append(tensor)
            return len(self._arrays) - 1

        return self.once(tensor, ("array", role), register)

    def once(self, tensor: Tensor, purpose: Any, make: Callable[[], T]) -> T:
        """Shares work on `tensor` between the stages of a scheme."""
        key = (id(tensor), purpose)
        if key not in self._memo:
            self._memo[key] = (tensor, make())
        result: T = self._memo[key][1]
        return result

    def finish(self, next_states: Sequence[Symbol]) -> tuple[Program, list[Tensor]]:
        program = self.graph.finish([symbol.value for symbol in next_states])
        used = sorted({array for node in program.nodes for array in node.arrays})
        if len(used) < len(self._arrays):
            nodes = (n._replace(arrays=tuple(map(used.index, n.arrays))) for n in program.nodes)
            program = Program(tuple(nodes), program.next_states)
        self._memo.clear()  # It holds symbols, which hold the tracer: a cycle full of tensors.
        return program, [self._arrays[array] for array in used]


def with_unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride()[-1] == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


class Symbol(Arithmetic):
    """A value of `width` columns for each row and step."""

    # Known to be zero wherever it is finite.
    is_zero = False
    # It stands for a Python number, which PyTorch treats otherwise than a tensor at some kinks.
    is_number = False

    def __init__(self, tracer: Tracer, width: int) -> None:
        self.tracer = tracer
        self.width = int(width)

    @functools.cached_property
    def value(self) -> Value:
        """This symbol's node. Made on first use, so what is folded away costs nothing."""
        return self._make_node()

    def _make_node(self) -> Value:
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.__name__
        if name == "linear":
            return linear(*args)
        if name == "cat":
            return join(args[0])
        tracer = next(arg for arg in args if isinstance(arg, Symbol)).tracer
        lifted = [tracer.lift(arg) if isinstance(arg, Tensor) else arg for arg in args]
        return ELEMENTWISE[name](*lifted, **(kwargs or {}))

    def apply(self, op: str, *args: Any) -> Symbol:
        symbols = [self.tracer.lift(arg) for arg in args]
        symbol = _hoisted(POINTWISE[op].reference, symbols, saves=op not in ("add", "sub"))
        if symbol is None:
            symbol = _extend_lookup(op, symbols)
        if symbol is None:
            values = [symbol.value for symbol in symbols]
            symbol = Computed(self.tracer, values[0].apply(op, *values))
        if op in ("mul", "add", "sub"):
            symbol.is_zero = (any if op == "mul" else all)(part.is_zero for part in symbols)
        return symbol

    def regroup(self, sources: Sources) -> Symbol:
        if len(sources) == self.width and sources == _identity(self.width):
            return self
        if isinstance(self, Literal) and all(len(group) == 1 for group in sources):
            return Literal(self.tracer, self.number, len(sources))
        hoisted = _hoisted(lambda x: regrouper(sources, self.width, x.device)(x), [self])
        symbol = Computed(self.tracer, self.value.regroup(sources)) if hoisted is None else hoisted
        symbol.is_zero = self.is_zero
        return symbol

    def sqrt(self) -> Symbol:
        return self.unary("sqrt")

    def widen(self, width: int) -> Symbol:
        """Repeats all columns until there are `width`."""
        return (
            self
            if width == self.width
            else self.regroup(_identity(self.width) * (width // self.width))
        )

    def sum_runs(self, length: int) -> Symbol:
        """Sums each run of `length` neighbouring columns."""
        starts = range(0, self.width, length)
        return self.regroup(tuple(tuple(range(start, start + length)) for start in starts))

    def variable(self) -> Symbol:
        """An equal value in a node of its own, so that `vjp` counts only the paths through it."""
        one, graph = Literal(self.tracer, 1).value, self.tracer.graph
        graph.nodes.append(Node("mul", self.width, (self.value.position, one.position)))
        return Computed(self.tracer, graph[len(graph.nodes) - 1])

    def vjp(self, state: Symbol, cotangent: Symbol) -> Symbol:
        """cotangent . d self / d state"""
        position = state.value.position
        found = pull_back(self.tracer.graph, [(self.value, cotangent.value)], [position])
        return (
            Computed(self.tracer, found[position])
            if found
            else Literal(self.tracer, 0, state.width)
        )


class Computed(Symbol):
    def __init__(self, tracer: Tracer, value: Value) -> None:
        super().__init__(tracer, value.width)
        self.value = value


class Table(Symbol):
    def __init__(self, tracer: Tracer, tensor: Tensor, per_step: bool, per_row: bool) -> None:
        super().__init__(tracer, tensor.shape[-1])
        self.tensor = tensor
        self.per_step = per_step
        self.per_row = per_row

    def for_saving(self, *beside: Tensor) -> Tensor:
        """For an operation that autograd may save it from. The user's code may have saved a copy
        that symbols leave out, as of `cat` or `repeat`, so data must be free to be refilled.
        """
        tensor = self.tensor
        is_weight = tensor.requires_grad and not self.per_row
        is_ours = self.per_step or self.is_number or isinstance(self, Literal)
        is_saved = torch.is_grad_enabled() and any(x.requires_grad for x in beside)
        return tensor.clone() if is_saved and not (is_weight or is_ours) else tensor

    def _make_node(self) -> Value:
        flags = (self.per_step, self.per_row)
        array = self.tracer.array(self.tensor, flags)
        return self.tracer.graph.add("load", self.width, arrays=(array,), detail=flags)


class Literal(Table):
    """A Python number, in every column."""

    def __init__(self, tracer: Tracer, number: float, width: int = 1) -> None:
        Symbol.__init__(self, tracer, width)
        self.number = number
        self.is_zero = number == 0
        self.per_step = self.per_row = False

    @functools.cached_property
    def tensor(self) -> Tensor:  # type: ignore[override]
        tracer = self.tracer
        return torch.full((self.width,), self.number, dtype=tracer.dtype, device=tracer.device)

    def _make_node(self) -> Value:
        return self.tracer.graph.constant(self.number, self.width)


class Lookup(Symbol):
    """A combination of stored rows, such as a spline, that the kernel evaluates itself."""

    # Scaling the terms of a difference before they cancel would lose its leading digits.
    is_difference = False
    # Whether the index and the basis differ by row.
    per_row = False

    def __init__(self, tracer: Tracer, index: Tensor, basis: Tensor, data: list[Tensor]) -> None:
        super().__init__(tracer, data[0].shape[-1])
        self.index = index
        self.basis = basis
        self.data = data

    def regroup(self, sources: Sources) -> Symbol:
        first = sources[0][0] if sources[0] else 0
        if (
            len(sources) == self.width
            or sources != _identity(self.width)[first : first + len(sources)]
        ):
            return super().regroup(sources)
        data = [term.narrow(-1, first, len(sources)) for term in self.data]
        return type(self)(self.tracer, self.index, self.basis, data)

    def _make_node(self) -> Value:
        tensors = (self.index, self.basis, *self.data)
        arrays = tuple(self.tracer.array(tensor, "lookup") for tensor in tensors)
        return self.tracer.graph.add("lookup", self.width, arrays=arrays)


class Joined(Symbol):
    """A concatenation, kept in pieces so that a linear layer can take them one by one."""

    def __init__(self, pieces: list[Symbol]) -> None:
        super().__init__(pieces[0].tracer, sum(piece.width for piece in pieces))
        self.pieces = pieces

    def _make_node(self) -> Value:
        placed, start, pieces = [], 0, self.pieces
        if len(pieces) > 4:
            # By halves, or the cost would be that of the whole width for each piece.
            pieces = [Joined(pieces[: len(pieces) // 2]), Joined(pieces[len(pieces) // 2 :])]
        for piece in pieces:
            after = self.width - start - piece.width
            placed.append(piece.regroup(((),) * start + _identity(piece.width) + ((),) * after))
            start += piece.width
        return functools.reduce(Symbol.__add__, placed).value


class Affine(Symbol):
    """Matrix products plus offsets, kept apart so that a next linear layer can be folded in."""

    def __init__(self, products: list[tuple[Symbol, Tensor]], offsets: list[Symbol]) -> None:
        super().__init__(products[0][0].tracer, products[0][1].shape[0])
        self.products = products
        self.offsets = offsets

    def _make_node(self) -> Value:
        total = functools.reduce(Symbol.__add__, self.offsets).value if self.offsets else None
        for x, weight in self.products:
            arrays = (self.tracer.array(weight, "weight"),)
            product = self.tracer.graph.add("matmul", self.width, [x.value], arrays, (False,))
            total = product if total is None else product + total
        assert total is not None
        return total

    def folds_into(self, width: int) -> bool:
        inputs = sum(x.width for x, _ in self.products)
        return "value" not in vars(self) and inputs * width < (inputs + width) * self.width


def join(pieces: Sequence[Symbol]) -> Symbol:
    flat = [part for p in pieces for part in (p.pieces if isinstance(p, Joined) else [p])]
    hoisted = _hoisted(_cat, flat)
    return Joined(flat) if hoisted is None else hoisted


def linear(x: Symbol, weight: Tensor, bias: Tensor | None = None) -> Symbol:
    tracer = x.tracer
    if weight.dim() != 2 or weight.shape[1] != x.width:
        raise ValueError(
            f"A layer with weights {tuple(weight.shape)} was given {x.width} channels."
        )
    weight = tracer.cast(weight)
    pieces = x.pieces if isinstance(x, Joined) else [x]
    widths = tuple(piece.width for piece in pieces)
    blocks = (
        [weight]
        if len(pieces) == 1
        else tracer.once(weight, widths, lambda: column_blocks(weight, widths))
    )
    bias = None if bias is None else tracer.cast(bias)

    products: list[tuple[Symbol, Tensor]] = []
    offsets: list[Symbol] = []
    pending = list(zip(pieces, blocks, strict=True))
    while pending:
        piece, block = pending.pop(0)
        if isinstance(piece, Table) and not (piece.per_step and piece.per_row):
            tensor = torch.nn.functional.linear(piece.for_saving(block), block, bias)
            offsets.append(Table(tracer, tensor, piece.per_step, piece.per_row))
            bias = None
        elif isinstance(piece, Affine) and piece.folds_into(len(weight)):
            products += [(inner, _fold(tracer, block, first)) for inner, first in piece.products]
            pending += [(offset, block) for offset in piece.offsets]
        else:
            products.append((piece, block))
    if bias is not None:
        offsets.append(tracer.table(bias))
    return Affine(products, offsets) if products else functools.reduce(Symbol.__add__, offsets)


@as_one_call
def column_blocks(whole: Tensor, widths: tuple[int, ...]) -> Sequence[Tensor]:
    """Views of a weight, or of series (batch, knots, columns) with the knots first."""
    return (whole.transpose(0, 1) if whole.dim() == 3 else whole).split_with_sizes(widths, -1)


def _fold(tracer: Tracer, second: Tensor, first: Tensor) -> Tensor:
    return tracer.once(second, ("fold", id(first)), lambda: (second @ first, first))[0]


def _hoisted(
    function: Callable[..., Tensor], symbols: list[Symbol], saves: bool = False
) -> Symbol | None:
    """function(*symbols), if PyTorch can compute it outside the loop."""
    tables = [symbol for symbol in symbols if isinstance(symbol, Table)]
    if len(tables) < len(symbols):
        return None
    per_step = any(table.per_step for table in tables)
    per_row = any(table.per_row for table in tables)
    if per_step and per_row:
        return None
    tensors = [table.tensor for table in tables]
    operands = [table.for_saving(*tensors) for table in tables] if saves else tensors
    return Table(tables[0].tracer, function(*operands), per_step, per_row)


def _extend_lookup(op: str, symbols: list[Symbol]) -> Symbol | None:
    """op(*symbols), if that is still one lookup. This finds splines in users' code."""
    if op not in ("add", "sub", "mul", "div"):
        return None
    a, b = symbols
    if op == "mul" and isinstance(b, Lookup):
        a, b = b, a
    if not isinstance(a, Lookup):
        return None
    if op in ("mul", "div") and isinstance(b, Table) and b.width == 1:
        if not (b.per_row > a.per_row or b.tensor.requires_grad or a.is_difference):
            return type(a)(a.tracer, a.index, POINTWISE[op].reference(a.basis, b.tensor), a.data)
    elif op in ("add", "sub") and isinstance(b, Lookup):
        data = a.data + b.data
        if a.index is b.index and a.width == b.width and len(data) <= MAX_LOOKUP_TERMS:
            basis = torch.cat([a.basis, b.basis if op == "add" else -b.basis], -1)
            lookup = type(a)(a.tracer, a.index, basis, data)
            lookup.is_difference = op == "sub" or a.is_difference or b.is_difference
            return lookup
    return None


@as_one_call
def _cat(*tensors: Tensor) -> Tensor:
    leading = torch.broadcast_tensors(*(tensor[..., :1] for tensor in tensors))[0].shape[:-1]
    return torch.cat([tensor.expand(*leading, -1) for tensor in tensors], -1)


def _identity(width: int) -> Sources:
    return tuple((column,) for column in range(width))
