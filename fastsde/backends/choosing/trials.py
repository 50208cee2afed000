"""Small solves whose right answers are known: a backend's values and gradients, beside PyTorch's.

The right answers are computed on the CPU in float64, so they owe nothing to the card.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastsde.backends import operators, reference
from fastsde.backends.choosing import registry
from fastsde.backends.interface import Schedule
from fastsde.precision import allows_tf32
from fastsde.program import philox
from fastsde.program.graph import Program
from fastsde.program.jump_step import JUMP_STREAM, JumpCoefficients, JumpStep
from fastsde.program.plan import make_plan
from fastsde.program.symbols import BROWNIAN_STREAM, Tracer, linear

# The numerical contract: the largest error, relative to the largest entry.
TOLERANCE = {torch.float32: 2e-4, torch.float64: 1e-9}
TF32_TOLERANCE = 1e-2

_CPU = torch.device("cpu")
# Odd, so that every tile has padding.
_WIDTH, _CHANNELS, _STEPS = 37, 3, 5
_SEED = 0x1234_5678_9ABC_DEF1

# What the backend gave, and what is right.
Pairs = list[tuple[Tensor, Tensor]]


class SolveTrial(NamedTuple):
    dtype: torch.dtype
    batch: int
    hidden: int
    keep_tape: bool

    def run(self, backend: str, device: torch.device) -> Pairs:
        def fused(
            program: Program, states: Sequence[Tensor], arrays: Sequence[Tensor], schedule: Schedule
        ) -> tuple[Tensor, list[Tensor]]:
            wanted = tuple(position for position, a in enumerate(arrays) if a.requires_grad)
            plan = make_plan(program, wanted, self.keep_tape)
            layout = registry.load(backend, device).prepare(plan, self.batch, self.dtype, device)
            request = operators.Request(backend, program, wanted, self.keep_tape, layout)
            return operators.solve(request, states, arrays, schedule)

        found = self._results(fused, self.dtype, device)
        return list(zip(found, self._results(reference.solve, torch.float64, _CPU), strict=True))

    def _results(
        self,
        solve: Callable[..., tuple[Tensor, list[Tensor]]],
        dtype: torch.dtype,
        device: torch.device,
    ) -> list[Tensor]:
        normal, leaves = _normals(dtype, device), []

        def leaf(*shape: int, scale: float = 1.0) -> Tensor:
            leaves.append((scale * normal(*shape)).requires_grad_())
            return leaves[-1]

        def weight(outputs: int, inputs: int) -> Tensor:
            return leaf(outputs, inputs, scale=inputs**-0.5)

        tracer = Tracer(dtype, device)
        y, y0 = tracer.state(_WIDTH), leaf(self.batch, _WIDTH)
        knots = torch.arange(_STEPS, device=device) // 2
        terms = [leaf(_STEPS, self.batch, _CHANNELS) for _ in range(2)]
        path = tracer.lookup(knots, normal(_STEPS, 1, 2), terms)
        # Smooth functions only: rounding can put a ReLU on either side of its kink.
        x = linear(y, weight(self.hidden, _WIDTH)) + linear(path, weight(self.hidden, _CHANNELS))
        x = linear(x.unary("tanh"), weight(self.hidden, self.hidden), leaf(self.hidden))
        f = linear(x.unary("tanh"), weight(_WIDTH, self.hidden)) - y.sum_runs(_WIDTH) * 0.03
        g = y.unary("sigmoid") * tracer.table(leaf(_STEPS, 1, _WIDTH), per_step=True)
        noise = tracer.draw("normal", _WIDTH) + tracer.draw("uniform", _WIDTH)
        program, arrays = tracer.finish([y + 0.5 * (f + g * noise)])

        # Steps with no output, with one and with two.
        starts = torch.tensor([0, 0, 2, 2, 3, 4], device=device)
        schedule = Schedule(starts, normal(4, 2), torch.tensor([_SEED], device=device), 7)
        trajectory, (final,) = solve(program, [y0], arrays, schedule)
        # As a loss: given cotangents, torch would spend half a second importing sympy.
        loss = (trajectory * normal(*trajectory.shape)).sum() + (final * normal(*final.shape)).sum()
        return [trajectory, final, *torch.autograd.grad(loss, leaves)]


class JumpTrial(NamedTuple):
    dtype: torch.dtype

    def run(self, backend: str, device: torch.device) -> Pairs:
        engine = registry.load(backend, device)
        engine.prepare_jump(device)
        rows, width, step, seed = 3, 600, 2, torch.tensor([_SEED])
        c = JumpCoefficients(0.1, 0.2, 0.3, probability=0.5, size=0.4, dt_change=-0.6, dt=0.7)
        inputs = _normals(self.dtype, device)(3, rows, width, 1)
        outputs = torch.full_like(inputs, torch.nan)
        for backward, (state, drift, next_state) in (
            (False, (inputs[0], inputs[1], outputs[2])),
            (True, (outputs[0], outputs[1], inputs[2])),
        ):
            engine.jump(
                JumpStep(state, drift, next_state, seed.to(device), backward, step, False, c)
            )

        normal, uniform = (
            philox.draw(op, seed, stream, range(step, step + 1), rows, width, torch.float64)[0]
            for op, stream in (("normal", BROWNIAN_STREAM), ("uniform", JUMP_STREAM))
        )
        jumps = (uniform < c.probability).double()
        signs = torch.where(uniform < c.probability / 2, -jumps, jumps)
        of_state = 1 + c.multiplicative * normal + c.size * signs
        of_drift = c.dt + c.dt_change * jumps + c.by_drift * normal
        state, drift, cotangent = inputs[..., 0].to(_CPU, torch.float64)
        next_state = of_state * state + of_drift * drift + c.additive * normal
        right = [of_state * cotangent, of_drift * cotangent, next_state]
        return list(zip(outputs[..., 0], right, strict=True))


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    return TF32_TOLERANCE if dtype == torch.float32 and allows_tf32(device) else TOLERANCE[dtype]


def largest_error(pairs: Pairs) -> float:
    errors = [(found.to(right) - right).abs().max() / right.abs().max() for found, right in pairs]
    # A tensor's max keeps a NaN, where Python's may drop it.
    return torch.stack(errors).max().item()


def _normals(dtype: torch.dtype, device: torch.device) -> Callable[..., Tensor]:
    """The same numbers for any dtype and device, from a generator that is nobody else's."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32).to(
        device, dtype
    )
