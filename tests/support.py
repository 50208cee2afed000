"""Inputs and comparisons that several test files share."""

import torch
import torchcde
import torchsde

from fastsde.backends import operators, tape_memory
from fastsde.backends.choosing import first_use
from fastsde.cache import Cache
from fastsde.program.symbols import Tracer
from fastsde.solver import grid

# The numerical contract.
TOLERANCE = {torch.float32: 2e-4, torch.float64: 1e-9}


def skip_first_use_check(monkeypatch):
    monkeypatch.setattr(first_use, "require_checked", lambda backend, device: None)


def force_replay(monkeypatch):
    monkeypatch.setattr(tape_memory, "_budget", 0)


def use_the_backends_methods(monkeypatch):
    """Has CPU solves pass through `forward` and `backward`, as those on a GPU do."""
    monkeypatch.delattr("fastsde.backends.cpu.CpuBackend.kernels")
    monkeypatch.setattr("fastsde.solver.compile.CACHE", Cache(1 << 30))


def assert_matches(actual, expected, what="value", tolerance=None):
    """The same NaN and infinities, and elsewhere an error small beside the largest entry."""
    assert actual.shape == expected.shape, what
    assert actual.dtype == expected.dtype, what
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    finite = expected[expected.isfinite()]
    scale = finite.abs().max().item() if finite.numel() else 0
    atol = (tolerance or TOLERANCE[expected.real.dtype]) * scale
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=atol, equal_nan=True, msg=lambda m: f"{what}: {m}"
    )


def values_and_gradients(outputs, inputs):
    """The outputs, then each input's gradient under fixed random cotangents."""
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    generator = torch.Generator().manual_seed(1)
    loss = sum((o * torch.randn(o.shape, generator=generator).to(o)).sum().real for o in outputs)
    return [*outputs, *torch.autograd.grad(loss, inputs, materialize_grads=True)]


def assert_same_solve(solve, reference, inputs):
    """Both callables give the same outputs, and the same gradients for `inputs`."""
    inputs = list(inputs)
    expected = values_and_gradients(reference(), inputs)
    actual = values_and_gradients(solve(), inputs)
    first_gradient = len(expected) - len(inputs)
    for i, (a, e) in enumerate(zip(actual, expected, strict=True)):
        assert_matches(
            a, e, f"output {i}" if i < first_gradient else f"gradient {i - first_gradient}"
        )


def random_path(batch, points, channels, dtype=torch.float64, device="cpu"):
    """Natural cubic coefficients at irregular times on [0, 1]."""
    times = (torch.rand(points, dtype=dtype) + 0.5).cumsum(0)
    times = (times - times[0]) / (times[-1] - times[0])
    coeffs = torchcde.natural_cubic_coeffs(torch.randn(batch, points, channels, dtype=dtype), times)
    return coeffs.to(device), times.to(device)


def model_with_path(
    kind, batch=5, width=6, dtype=torch.float64, device="cpu", channels=3, points=6, **options
):
    """A model with its path set, then y0, the coefficients and the times."""
    sde = kind(channels, width, **options).to(device, dtype)
    coeffs, times = random_path(batch, points, channels, dtype, device)
    sde.set_X(coeffs.requires_grad_(), times)
    return sde, torch.randn(batch, width, dtype=dtype).to(device).requires_grad_(), coeffs, times


def brownian(y0, channels=None, t0=0.0, t1=1.0):
    size = (len(y0), channels or y0.shape[1])
    return torchsde.BrownianInterval(
        t0, t1, size, y0.dtype, y0.device, entropy=7, levy_area_approximation="space-time"
    )


def run_program(backend, step, states, steps=1, seed=3, first_step=0):
    """Runs step(tracer, *states) -> next states. Returns the trajectory, then the final states."""
    y0 = states[0]
    tracer = Tracer(y0.dtype, y0.device)
    symbols = step(tracer, *[tracer.state(state.shape[1]) for state in states])
    program, arrays = tracer.finish(symbols if isinstance(symbols, tuple) else [symbols])
    times = torch.arange(steps + 1, dtype=y0.dtype)
    schedule = grid.through(times, y0.device).schedule(
        torch.tensor([seed], device=y0.device), y0.dtype
    )
    trajectory, finals = operators.run(
        backend, program, states, arrays, schedule._replace(first_step=first_step), print
    )
    return [trajectory, *finals]
