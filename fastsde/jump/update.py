"""One step around a drift that PyTorch has computed: a single kernel, and one for backward.

    next = a * state + b * drift + c

The factors depend on the draws alone. So backward is (a * cotangent, b * cotangent) from the same
draws, only the seed is saved, and the derivative of backward is the step again without c.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsde.backends.choosing import registry
from fastsde.backends.recycling import Recycler
from fastsde.jump.step import JumpSettings, advance
from fastsde.program import philox
from fastsde.program.jump_step import JumpCoefficients, JumpStep

_COMMON = "Tensor seed, str backend, int channels, int step, bool per_sample, float[] coefficients"
_library = torch.library.Library("fastsde", "FRAGMENT")
_library.define(f"jump_step(Tensor state, Tensor drift, {_COMMON}) -> Tensor")
# -> the cotangents of the state (empty if it is `cotangent` itself) and of the drift
_library.define(f"jump_step_backward(Tensor cotangent, {_COMMON}) -> (Tensor, Tensor)")

Allocator = Callable[[Tensor, Any], Tensor]
_results = Recycler(blocks=4, largest=16 << 20, slack=1)


class _Rule(NamedTuple):
    backend: str
    # The size of the last axis if the state has been moved to channels last, else 1.
    channels: int
    step: int
    per_sample: bool
    coefficients: JumpCoefficients


def choose_backend(backend: str, device: torch.device, warn: registry.Warn) -> str:
    """The backend that takes single steps on `device`."""

    def attempt(name: str) -> str:
        registry.load(name, device).prepare_jump(device)
        return name

    return registry.first_available(backend, device, attempt, warn) or "torch"


def update(
    settings: JumpSettings, backend: str, h: Tensor, f: Tensor, seed: Tensor | None, step: int
) -> Tensor:
    """`h` and `f` have the same shape, device and working dtype. No seed means no noise."""
    dt, probability = settings.step_size(step), settings.probability(step)
    if seed is None:
        return torch.add(h, f, alpha=dt)
    rows, width = math.prod(h.shape[:1]), math.prod(h.shape[1:])
    channels_last = h.dim() > 2 and not h.is_contiguous() and h.movedim(1, -1).is_contiguous()
    rule = _Rule(
        backend, 1, step, settings.jump == "depth", _coefficients(settings, dt, probability)
    )

    if backend == "torch":

        def draw(op: str, columns: int, stream: int) -> Tensor:
            return philox.draw(op, seed, stream, range(step, step + 1), rows, columns, h.dtype)[0]

        flat = (x.reshape(rows, width) for x in (h, f))
        result: Tensor = advance(settings, next(flat), next(flat), dt, probability, draw, width)
        result = result.reshape(h.shape)
    elif channels_last and math.prod(h.shape[2:]) % 4 == 0:
        rule = rule._replace(channels=h.shape[1])
        result = _Step.apply(h.movedim(1, -1), f.movedim(1, -1), seed, rule)
        return result.movedim(-1, 1)
    else:
        result = _Step.apply(h, f, seed, rule)
    return result.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else result


def _coefficients(settings: JumpSettings, dt: float, probability: float) -> JumpCoefficients:
    spread = settings.sigma * math.sqrt(dt)
    drops = settings.jump in ("dropout", "depth")
    dt = dt / (1 - probability) if drops else dt
    return JumpCoefficients(
        additive=spread * (settings.noise == "additive"),
        multiplicative=spread * (settings.noise == "multiplicative"),
        by_drift=spread * (settings.noise == "dropout"),
        probability=probability,
        size=settings.jump_scale * (settings.jump == "signed"),
        dt_change=-dt * drops,
        dt=dt,
    )


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: Tensor, drift: Tensor, seed: Tensor, rule: _Rule) -> Tensor:
        ctx.save_for_backward(seed)
        ctx.rule = rule._replace(coefficients=rule.coefficients._replace(additive=0.0))
        return torch.ops.fastsde.jump_step.default(state, drift, seed, *rule)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        coefficients = ctx.rule.coefficients
        if not (coefficients.diffuses or coefficients.probability):
            return cotangent, cotangent * coefficients.dt, None, None
        (seed,) = ctx.saved_tensors
        if torch.is_grad_enabled():
            of_state, of_drift = _StepBackward.apply(cotangent, seed, ctx.rule)
        else:
            of_state, of_drift = torch.ops.fastsde.jump_step_backward.default(
                cotangent, seed, *ctx.rule
            )
        return of_state if coefficients.scales_state else cotangent, of_drift, None, None


class _StepBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cotangent: Tensor, seed: Tensor, rule: _Rule) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(seed)
        ctx.rule = rule
        return torch.ops.fastsde.jump_step_backward.default(cotangent, seed, *rule)

    @staticmethod
    def backward(ctx: Any, state: Tensor, drift: Tensor) -> tuple[Tensor | None, ...]:
        state = state if ctx.rule.coefficients.scales_state else torch.zeros_like(drift)
        return _Step.apply(state, drift, *ctx.saved_tensors, ctx.rule), None, None


def _allocate(state: Tensor, *rest: Any, new: Allocator = Tensor.new_empty) -> Tensor:
    return new(state, state.shape)


def _allocate_cotangents(
    cotangent: Tensor, *rest: Any, new: Allocator = Tensor.new_empty
) -> tuple[Tensor, Tensor]:
    shape = cotangent.shape if JumpCoefficients(*rest[-1]).scales_state else (0,)
    return new(cotangent, shape), new(cotangent, cotangent.shape)


def _launch(tensors: tuple[Tensor, ...], backward: bool, seed: Tensor, *rule: Any) -> None:
    backend, channels, step, per_sample, coefficients = rule
    if not tensors[-1].numel():
        return
    rows = math.prod(tensors[-1].shape[:1])
    state, drift, next_state = (
        x.contiguous().view(rows, -1, channels) if x.numel() else x for x in tensors
    )
    numbers = JumpCoefficients(*coefficients)
    registry.load(backend, next_state.device).jump(
        JumpStep(state, drift, next_state, seed, backward, step, per_sample, numbers)
    )


def _forward(state: Tensor, drift: Tensor, *rest: Any) -> Tensor:
    result = _allocate(state, new=_results.new_empty)
    _launch((state, drift, result), False, *rest)
    return result


def _backward(cotangent: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    results = _allocate_cotangents(cotangent, *rest, new=_results.new_empty)
    _launch((*results, cotangent), True, *rest)
    return results


_library.impl("jump_step", _forward, "CompositeExplicitAutograd")
_library.impl("jump_step_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("fastsde::jump_step", _allocate)
torch.library.register_fake("fastsde::jump_step_backward", _allocate_cotangents)
