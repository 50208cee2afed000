"""What `sdeint_adjoint` adds to a solve: little memory, and a choice of tensors."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde.capture.effects import Generators, memory_of
from fastsde.capture.reach import Reach
from fastsde.capture.snapshot import Snapshot
from fastsde.solver.equation import Equation
from fastsde.solver.pieces import Piece
from fastsde.torch_internals import FAULT, is_transformed, unseen_by_checkpoints, without_hooks

# (the inputs, the outputs' cotangents) -> the inputs' gradients
Pullback = Callable[[Sequence[Tensor], Sequence[Tensor | None]], Sequence[Tensor | None]]


class _Node(torch.autograd.Function):
    """Gives values that have no graph a backward pass."""

    @staticmethod
    def forward(ctx: Any, pullback: Pullback, values: list[Tensor], *inputs: Tensor) -> Any:
        ctx.pullback, ctx.inputs = pullback, inputs
        ctx.set_materialize_grads(False)
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * (2 + len(ctx.inputs))
        return None, None, *ctx.pullback(ctx.inputs, cotangents)


def _gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Nothing flows on through an input or into its hooks: the caller's backward pass does that."""
    pairs = zip(outputs, cotangents, strict=True)
    used = [(y, v) for y, v in pairs if v is not None and y.requires_grad]
    wanted = [x for x in inputs if x.requires_grad]
    if not (used and wanted):
        return [None] * len(inputs)
    with contextlib.ExitStack() as fences:
        for node in filter(None, (x.grad_fn for x in wanted)):
            fences.enter_context(node.register_prehook(lambda flowing: (None,) * len(flowing)))
        for tensor in wanted:
            fences.enter_context(without_hooks(tensor))
        ys, vs = zip(*used, strict=True)
        found = iter(
            torch.autograd.grad(ys, wanted, vs, True, torch.is_grad_enabled(), allow_unused=True)
        )
    return [next(found) if x.requires_grad else None for x in inputs]


def parameters(sde: Any, given: Iterable[Tensor] | None) -> list[Tensor]:
    if given is None:
        given = sde.parameters() if isinstance(sde, torch.nn.Module) else ()
    return [tensor for tensor in given if tensor.requires_grad]


def leaves_out(sde: Equation, chosen: list[Tensor]) -> bool:
    """Whether f or g can reach a tensor that needs a gradient, and is none of these."""
    if FAULT or is_transformed() or not torch.is_grad_enabled():
        return False
    listed = set(map(id, chosen))
    tensors = sde.known.inputs if sde.known else Reach(sde.functions.values()).tensors
    return any(tensor.requires_grad and id(tensor) not in listed for tensor in tensors)


class _WithZeroGradients(torch.autograd.Function):
    """As under torchsde's adjoint, a parameter that f and g never use gets zeros and not None."""

    @staticmethod
    def forward(ctx: Any, y0: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return y0.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, ...]:
        return cotangent, *map(torch.zeros_like, ctx.parameters)


def with_parameters(
    sde: Equation,
    listed: Iterable[Tensor] | None,
    solve: Piece,
    states: Sequence[Tensor],
    times: Sequence[Tensor] = (),
) -> tuple[Tensor, list[Tensor]]:
    """solve(states). If tensors are `listed`, only they, the states and times get gradients."""
    chosen = parameters(sde.owner, listed)
    if chosen and torch.is_grad_enabled() and not is_transformed():
        # A lazy one has no shape until f is called.
        shaped = [tensor for tensor in chosen if not torch.nn.parameter.is_lazy(tensor)]
        states = [_WithZeroGradients.apply(states[0], *shaped), *states[1:]]
    if listed is None or not leaves_out(sde, chosen):
        return solve(states)
    inner, chosen = [state.view_as(state) for state in states], [*chosen, *times]
    trajectory, finals = solve(inner)
    outputs = [trajectory, *finals]
    trajectory, *finals = _Node.apply(
        lambda _, cotangents: _gradients(outputs, [*inner, *chosen], cotangents),
        outputs,
        *states,
        *chosen,
    )
    return trajectory, finals


def recomputed(
    piece: Piece, roots: Iterable[Any], written: list[Tensor], states: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """piece(states), keeping no graph: backward runs it again, with all that `roots` reach as it
    is now. By then the user may have set another context, and f may have moved its own state on.

    `written` are the tensors that f and g are known to change in place.
    """
    reach, device = Reach(roots), states[0].device.type
    before, generators = Snapshot(reach, written), Generators()
    device = "cpu" if device == "meta" else device
    settings = (torch.get_autocast_dtype(device), torch.is_autocast_enabled(device), False)
    autocast = functools.partial(torch.autocast, device, *settings)
    known = set(map(memory_of, written))
    others = [x for x in reach.tensors if not x.is_inference() and memory_of(x) not in known]
    versions, inner = [x._version for x in others], [state.view_as(state) for state in states]
    with unseen_by_checkpoints(), autocast():
        trajectory, finals = piece(inner)
    if versions != [x._version for x in others] or not before.can_undo(Snapshot(reach)):
        return trajectory, finals
    references = _sources([trajectory, *finals], inner, reach.tensors)
    values = [trajectory.detach(), *(final.detach() for final in finals)]
    # A leaf that f made for itself goes with the graph.
    del trajectory, finals
    sources = [tensor for reference in references if (tensor := reference()) is not None]
    final, count = values[1].clone(), len(states)

    def pullback(inputs: Sequence[Tensor], cotangents: Sequence[Tensor | None]) -> Any:
        is_differentiated = torch.is_grad_enabled()
        with contextlib.ExitStack() as undo:
            undo.callback(Snapshot(reach, written).restore)
            undo.callback(Generators().restore)
            before.restore()
            generators.restore()
            with torch.enable_grad(), autocast():
                starts = [
                    x.view_as(x)
                    if is_differentiated
                    else x.detach().requires_grad_(x.requires_grad)
                    for x in inputs[:count]
                ]
                trajectory, finals = piece(starts)
            _check_repeated(finals[0].detach(), final)
            return _gradients([trajectory, *finals], [*starts, *inputs[count:]], cotangents)

    trajectory, *finals = _Node.apply(pullback, values, *states, *sources)
    return trajectory, finals


def _sources(
    outputs: list[Tensor], states: list[Tensor], held: list[Tensor]
) -> list[weakref.ref[Tensor]]:
    """The tensors from outside that the outputs' graph starts from, other than the states."""
    ends: dict[Any, Tensor] = {(x.grad_fn, x.output_nr): x for x in held if x.grad_fn}
    seen: set[Any] = {None, *(state.grad_fn for state in states)}
    found: dict[int, Tensor] = {}
    pending = [(y.grad_fn, y.output_nr) for y in outputs]
    while pending:
        node, _ = edge = pending.pop()
        tensor = ends.get(edge, getattr(node, "variable", None))
        if isinstance(tensor, Tensor):
            found[id(tensor)] = tensor
        elif node not in seen:
            seen.add(node)
            pending += node.next_functions  # type: ignore[union-attr]
    return [weakref.ref(tensor) for tensor in found.values()]


def _check_repeated(found: Tensor, expected: Tensor) -> None:
    scale = float(expected.abs().nan_to_num(0, 0).max()) if expected.numel() else 0
    rounding = min(1e-2, 64 * torch.finfo(expected.dtype).eps) * scale
    if not torch.allclose(found, expected, rtol=0, atol=rounding, equal_nan=True):
        raise RuntimeError(
            "sdeint_adjoint solved part of the SDE again for backward, and got another result. "
            "Do not change its tensors in place before backward, or use sdeint."
        )
