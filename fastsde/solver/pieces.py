"""A solve run as consecutive pieces, which backward may recompute one at a time."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

# states -> (a trajectory that starts with the first of them, the final states)
Piece = Callable[[Sequence[Tensor]], tuple[Tensor, list[Tensor]]]


def root_length(steps: int) -> int:
    """The length that gives about as many pieces as each has steps."""
    return math.isqrt(steps - 1) + 1


def chain(
    pieces: Sequence[Piece], states: Sequence[Tensor], recompute: bool
) -> tuple[Tensor, list[Tensor]]:
    parts: list[Tensor] = []
    for piece in pieces:
        run = _Recomputed(piece) if recompute and torch.is_grad_enabled() else piece
        trajectory, states = run(states)
        parts.append(trajectory)
    return joined(parts), list(states)


def joined(trajectories: Sequence[Tensor]) -> Tensor:
    """Each starts with the state in which the one before ended."""
    first, *rest = trajectories
    return torch.cat([first, *(part[1:] for part in rest)]) if rest else first


class _Slot:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()


class _Recomputed:
    """Drops what autograd saves during a piece, and runs the piece again when backward asks.

    Unlike torch.utils.checkpoint, it holds the tensors until the piece ends. So a function that
    calls autograd itself, as Milstein's scheme does, sets off no recomputation at every step.
    """

    def __init__(self, piece: Piece) -> None:
        self._piece = piece
        self._slots: list[weakref.ref[_Slot]] = []

    def __call__(self, states: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        device = self._device = states[0].device
        self._states = [state.detach().requires_grad_(state.requires_grad) for state in states]
        self._gpus = [device] if device.type == "cuda" else []
        self._generators = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._gpus)]
        self._autocast = functools.partial(
            torch.autocast,
            device.type,
            torch.get_autocast_dtype(device.type),
            torch.is_autocast_enabled(device.type),
        )
        with (
            torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack),
            self._autocast(cache_enabled=False),
        ):
            trajectory, finals = self._piece(states)
        self._final = finals[0].detach()
        for reference in self._slots:
            if slot := reference():
                slot.tensor = None
        return trajectory, finals

    @contextlib.contextmanager
    def _as_at_start(self) -> Iterator[None]:
        with torch.random.fork_rng(self._gpus), torch.enable_grad():
            torch.set_rng_state(self._generators[0])
            for gpu, state in zip(self._gpus, self._generators[1:], strict=True):
                torch.cuda.set_rng_state(state, gpu)
            yield

    def _pack(self, tensor: Tensor) -> _Slot:
        slot = _Slot(tensor)
        self._slots.append(weakref.ref(slot))
        return slot

    def _unpack(self, slot: _Slot) -> Tensor:
        if slot.tensor is None:
            self._refill()
        assert slot.tensor is not None
        return slot.tensor

    def _refill(self) -> None:
        saved: list[Tensor] = []

        def keep(tensor: Tensor) -> Tensor:
            saved.append(tensor.detach())
            return saved[-1]

        hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
        with self._as_at_start(), hooks, self._autocast(cache_enabled=False):
            final = self._piece(self._states)[1][0].detach()
        check_repeated(final, self._final, len(saved) == len(self._slots))
        for reference, tensor in zip(self._slots, saved, strict=True):
            if slot := reference():
                slot.tensor = tensor


def check_repeated(final: Tensor, expected: Tensor, is_alike: bool = True) -> None:
    if not (is_alike and _same_up_to_rounding(final, expected)):
        raise RuntimeError(
            "sdeint_adjoint solved part of the SDE again for backward, and got another result. "
            "Do not change its tensors in place before backward, or use sdeint."
        )


def _same_up_to_rounding(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or not b.numel():
        return a.shape == b.shape
    tolerance = min(1e-2, 64 * torch.finfo(b.dtype).eps)
    scale = float(b.abs().nan_to_num(0, 0).max())
    return torch.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True)
