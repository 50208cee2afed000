"""The jump-diffusion block."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastsde.brownian import seeding
from fastsde.errors import NotFusableError
from fastsde.jump import whole
from fastsde.jump.step import DIFFUSIONS, JumpSettings
from fastsde.jump.update import choose_backend, update
from fastsde.precision import is_autocasting, working_dtype
from fastsde.solver import problem
from fastsde.solver.problem import Problem
from fastsde.solver.reporting import report, warn_once
from fastsde.solver.run import TRANSFORMED
from fastsde.torch_internals import FAULT, is_transformed

_OPTIONS = (*JumpSettings._fields, "backend", "seed")
# Of samples, and of elements in each: both are counted in 32 bits.
_MAX_SIZE = problem.MAX_BATCH
_TIMES_AT_ONCE = 256

# Left out by the caller. None or 0 that the caller did give switches an effect off on purpose.
_UNSAID: Any = ...
_DEFAULTS = {"noise": None, "sigma": 0.0, "jump_rate": 0.0, "jump_scale": 0.0}


class JumpDiffusion(nn.Module):
    """Integrates `drift(t, h)` over [0, 1] in Euler steps, with noise and jumps:

        h <- h + f dt + g dW + jump_scale * h * S * N

    For each element, S is +1 or -1 evenly and N is Bernoulli(jump_rate * dt). The state has any
    shape, with samples along its first axis.

    `noise` and `sigma` go together, as do `jump_rate` and `jump_scale`; left out, both are off.
    Every argument is an attribute that may be changed between calls; see also `override`.
    `eval()` leaves noise and jumps on, since predictions are meant to be averaged over them.

    Args:
        drift: A module or function of a time, which is a tensor with no axes, and the state.
        dt: The last step is cut at 1.
        noise: g is sigma if "additive", sigma h if "multiplicative" and sigma f if "dropout".
        jump: "signed" is the jump above. "dropout" has f (1 - N) / (1 - jump_rate * dt) in place
            of f, and "depth" does that with one N for each sample. Neither uses `jump_scale`.
        backend: As for `sdeint`.
        seed: Gives every call the same noise. By default each draws one from torch's generator.
    """

    _unsaid: frozenset[str] = frozenset()

    def __init__(
        self,
        drift: whole.Drift,
        dt: float = 0.1,
        noise: str | None = _UNSAID,
        sigma: float = _UNSAID,
        jump_rate: float = _UNSAID,
        jump_scale: float = _UNSAID,
        *,
        jump: str | None = "signed",
        backend: str = "auto",
        seed: int | None = None,
    ) -> None:
        super().__init__()
        if not callable(drift):
            raise TypeError(f"drift must be callable as drift(t, h), not {type(drift).__name__}.")
        self.drift = drift
        self.dt, self.noise, self.sigma = dt, noise, sigma
        self.jump, self.jump_rate, self.jump_scale = jump, jump_rate, jump_scale
        self.backend, self.seed = backend, seed
        self._unsaid = frozenset(name for name in _DEFAULTS if getattr(self, name) is _UNSAID)
        vars(self).update({name: _DEFAULTS[name] for name in self._unsaid})
        self._settings()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self._unsaid:
            self._unsaid -= {name}

    def forward(self, h: Tensor) -> Tensor:
        # As in sdeint: neither capture nor the choice of a backend can be traced.
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._solve)(h)
        return self._solve(h)

    def explain(self, h: Tensor) -> str:
        """How `self(h)` would run, in a sentence."""
        settings, h = self._settings(), _checked_state(h)
        backend = self._backend(h)
        try:
            seed = seeding.as_seed(0, h.device)
            take = functools.partial(_take_steps, settings, backend, seed, h.dtype)
            whole.check(self._problem(settings, h, None), backend, take)
        except NotFusableError as reason:
            return f"The drift stays with PyTorch, and the {backend} backend steps: {reason}."
        return f"The {backend} backend runs the whole solve, drift included."

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in JumpSettings._fields)

    def _settings(self) -> JumpSettings:
        problem.check_backend(self.backend)
        seeding.as_seed(self.seed, torch.device("cpu"))
        settings = JumpSettings(*(getattr(self, name) for name in JumpSettings._fields)).checked()
        self._require("sigma", "noise", f"one of {tuple(DIFFUSIONS)}, or None for no noise")
        if self.jump == "signed":
            self._require("jump_rate", "jump_scale", "the size of a jump, or 0 for no jumps")
        return settings

    def _require(self, given: str, partner: str, choices: str) -> None:
        if getattr(self, given) and partner in self._unsaid:
            raise ValueError(
                f"{given}={getattr(self, given)!r} does nothing without {partner}. "
                f"Set {partner} to {choices}."
            )

    def _backend(self, h: Tensor) -> str:
        if not (FAULT or is_transformed()):
            return choose_backend(self.backend, h.device, functools.partial(warn_once, self))
        report(self, self.backend, NotFusableError(FAULT or TRANSFORMED), "Using the torch backend")
        return "torch"

    def _problem(self, settings: JumpSettings, h: Tensor, seed: Tensor | None) -> Problem:
        if FAULT or is_transformed():
            raise NotFusableError(FAULT or TRANSFORMED)
        drift = self.drift
        # Where a write to h could not be noticed, it must not matter.
        guarded = (lambda t, x: drift(t, x.clone())) if _version(h) is None else drift
        return whole.problem_of(guarded, settings, h, seed)

    def _solve(self, h: Tensor) -> Tensor:
        settings, h = self._settings(), _checked_state(h)
        # Only now: a schedule may set these after the block is made.
        self._require("noise", "sigma", "the size of the noise, or 0 for none")
        if self.jump == "signed":
            self._require("jump_scale", "jump_rate", "the jumps in unit time, or 0 for none")
        backend, draws = self._backend(h), bool(settings.noise or settings.jump)
        version, seed = _version(h), seeding.as_seed(self.seed, h.device)
        seed = seeding.random_seed(h.device) if seed is None and draws else seed
        take = functools.partial(_take_steps, settings, backend, seed if draws else None, h.dtype)
        try:
            task = self._problem(settings, h, seed)
        except NotFusableError:
            # No warning: for a convolutional drift, this is the fast way.
            return take(self.drift, range(settings.steps), h.to(working_dtype(h.dtype))).to(h.dtype)
        stepper = whole.start(task, backend, take)
        _refuse_writes(h, version)
        return whole.solve(stepper, draws).to(h.dtype)


def _take_steps(
    settings: JumpSettings,
    backend: str,
    seed: Tensor | None,
    dtype: torch.dtype,
    drift: whole.Drift,
    steps: range,
    state: Tensor,
) -> Tensor:
    """The drift is given t and h in `dtype`."""
    for step, t in zip(steps, _times(settings, steps, state, dtype), strict=True):
        f = _call_drift(drift, t, state.to(dtype))
        whole.check_drift(f, state)
        state = update(settings, backend, state, f.to(state.dtype), seed, step)
    return state


@contextlib.contextmanager
def override(model: nn.Module, **options: Any) -> Iterator[None]:
    """Sets these options on every `JumpDiffusion` in `model`, and restores them afterwards.

    `override(model, noise=None, jump=None)` leaves the plain neural ODE. With activation
    checkpointing, call backward inside the block too, since it runs the model again.
    """
    if unknown := options.keys() - _OPTIONS:
        raise TypeError(f"{sorted(unknown)} cannot be overridden. The options are {_OPTIONS}.")
    blocks = [module for module in model.modules() if isinstance(module, JumpDiffusion)]
    if not blocks:
        raise ValueError(f"This {type(model).__name__} holds no JumpDiffusion to override.")
    before = [{name: getattr(block, name) for name in (*options, "_unsaid")} for block in blocks]
    try:
        for block in blocks:
            vars(block).update(options, _unsaid=block._unsaid.difference(options))
            block._settings()
        yield
    finally:
        for block, values in zip(blocks, before, strict=True):
            vars(block).update(values)


def _call_drift(drift: whole.Drift, t: Tensor, h: Tensor) -> Tensor:
    """A copy of h at each step would cost as much as the update, so a write to it is refused."""
    version = _version(h)
    f = drift(t, h.clone() if version is None else h)
    _refuse_writes(h, version)
    return f


def _version(h: Tensor) -> int | None:
    """None for a tensor that counts no writes."""
    return None if FAULT or h.is_inference() or is_transformed() else h._version


def _refuse_writes(h: Tensor, version: int | None) -> None:
    if _version(h) != version:
        raise ValueError(
            "The drift changed h in place, but the step still needs it. "
            "Give its first layer inplace=False, or have it work on h.clone()."
        )


def _times(settings: JumpSettings, steps: range, h: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """Each in memory of its own. Made a few at a time, since there may be millions."""
    for first in steps[::_TIMES_AT_ONCE]:
        end = min(first + _TIMES_AT_ONCE, steps.stop)
        counts = torch.arange(first, end, dtype=h.dtype, device=h.device)
        yield from map(torch.clone, (counts * settings.dt).to(dtype))


def _checked_state(h: Any) -> Tensor:
    if not isinstance(h, Tensor):
        raise TypeError(f"h must be a tensor, not {type(h).__name__}.")
    if working_dtype(h.dtype) not in (torch.float32, torch.float64):
        raise TypeError(f"h must be real floating point, not {h.dtype}. Pass h.float().")
    if max(math.prod(h.shape[:1]), math.prod(h.shape[1:])) > _MAX_SIZE:
        raise ValueError(
            f"h has shape {tuple(h.shape)}, but the limit is {_MAX_SIZE:,} samples of as many "
            "elements. Split it."
        )
    return h.to(working_dtype(h.dtype)) if is_autocasting(h) else h
