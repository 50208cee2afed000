"""Each way to solve a case: (case, train) -> a callable that takes one step of work.

A training step is a forward pass, a loss on the final state and the gradients of all weights.
Every contender draws fresh noise and evaluates the spline at each step, inside the timed call.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torchsde
from torch import Tensor
from torch.nn.functional import linear

import fastsde
from bench.workloads import Case

Work = Callable[[], Any]


def as_work(final_state: Callable[[], Tensor], parameters: Iterable[Tensor], train: bool) -> Work:
    weights = list(parameters)

    def work() -> Any:
        with torch.set_grad_enabled(train):
            z = final_state()
            return (
                torch.autograd.grad(z.square().mean(), weights, allow_unused=True) if train else z
            )

    return work


def fused(case: Case, train: bool, method: str = "euler", sde: Any = None, **options: Any) -> Work:
    sde = sde or case.model
    solve = fastsde.sdeint_adjoint if options.pop("adjoint", False) else fastsde.sdeint
    return as_work(
        lambda: solve(sde, case.y0, case.ts, method=method, dt=case.dt, **options)[-1],
        sde.parameters(),
        train,
    )


def hinted_brownian(y0: Tensor, end: float, dt: float, method: str, extra_channels: int = 0) -> Any:
    """torchsde's Brownian motion at its fastest: told the step size, and with no needless areas."""
    size = (y0.shape[0], y0.shape[1] + extra_channels)
    area = "space-time" if method == "srk" else "none"
    return torchsde.BrownianInterval(
        0.0, end, size, y0.dtype, y0.device, dt=dt, levy_area_approximation=area
    )


def with_torchsde(case: Case, train: bool, method: str = "euler", sde: Any = None) -> Work:
    sde = sde or case.model
    fewer = case.workload.width - case.workload.channels if sde.noise_type == "general" else 0

    def final_state() -> Tensor:
        bm = hinted_brownian(case.y0, case.steps * case.dt, case.dt, method, -fewer)
        return torchsde.sdeint(sde, case.y0, case.ts, bm, method, case.dt)[-1]

    return as_work(final_state, sde.parameters(), train)


def module_loop(case: Case, sde: Any) -> Work:
    """Euler's method by hand around a module's f and g, with the noise drawn at once."""
    general = sde.noise_type == "general"
    size = (len(case.y0), case.workload.channels, 1) if general else case.y0.shape

    def final_state() -> Tensor:
        y = case.y0
        increments = torch.randn(case.steps, *size).mul_(case.dt**0.5)
        for t, dW in zip(case.times[:-1], increments, strict=True):
            moved, g = torch.add(y, sde.f(t, y), alpha=case.dt), sde.g(t, y)
            y = moved + torch.bmm(g, dW)[..., 0] if general else torch.addcmul(moved, g, dW)
        return y

    return as_work(final_state, sde.parameters(), True)


def euler_step(
    z: Tensor, piece: Tensor, bias: Tensor, noise: Tensor, dt: float, weights: list[Tensor]
) -> Tensor:
    a, b, two_c, three_d = piece.chunk(4, -1)
    path = a + (b + (two_c / 2 + three_d * (dt / 3)) * dt) * dt
    hidden = linear(torch.cat([z, path], -1), weights[0], bias)
    for weight, layer_bias in zip(weights[1::2], weights[2::2], strict=True):
        hidden = linear(hidden.relu(), weight, layer_bias)
    return torch.addcmul(z, z, torch.add(noise, hidden.tanh(), alpha=dt))


def loop_final_state(
    case: Case, step: Callable[..., Tensor] = euler_step, normals: Tensor | None = None
) -> Tensor:
    """By hand, with all that is free of the state done first. It never synchronises a GPU."""
    zeta, *rest = case.model.drift_layers
    first, second = case.model.diffusion_layers
    t = case.times[:-1, None]
    code = torch.cat([t.sin(), t.cos()], -1)
    biases = linear(code, zeta.weight[:, :2], zeta.bias)
    sigma = second(first(code).relu()).tanh() * case.dt**0.5
    if normals is None:
        normals = torch.randn(case.steps, *case.y0.shape, device=case.y0.device)
    weights = [zeta.weight[:, 2:].contiguous(), *(p for layer in rest for p in layer.parameters())]
    z = case.y0.clone().requires_grad_(torch.is_grad_enabled())
    for index, (bias, scale, normal) in enumerate(zip(biases, sigma, normals, strict=True)):
        # A knot belongs to the interval that it ends, as in torchcde.
        piece = case.coeffs[:, index - 1] if index else _first_piece(case.coeffs)
        z = step(z, piece, bias, scale * normal, case.dt, weights)
    return z


def _first_piece(coeffs: Tensor) -> Tensor:
    """A constant piece at the path's first value."""
    channels = coeffs.shape[-1] // 4
    return torch.nn.functional.pad(coeffs[:, 0, :channels], (0, 3 * channels))


def plain_loop(case: Case, train: bool) -> Work:
    return as_work(lambda: loop_final_state(case), case.model.parameters(), train)


def compiled_loop(case: Case, train: bool) -> Work:
    torch.compiler.reset()
    step = torch.compile(euler_step, fullgraph=True, dynamic=False)
    return as_work(lambda: loop_final_state(case, step), case.model.parameters(), train)


def jax_scan(case: Case, train: bool) -> Work:
    from bench import jax_peers

    return jax_peers.as_work(jax_peers.scan, case, train)


def with_diffrax(case: Case, train: bool) -> Work:
    from bench import jax_peers

    return jax_peers.as_work(jax_peers.diffrax_solve, case, train)


CONTENDERS: dict[str, Callable[[Case, bool], Work]] = {
    "fastsde": fused,
    "torchsde": with_torchsde,
    "loop": plain_loop,
    "compiled": compiled_loop,
    "jax": jax_scan,
    "diffrax": with_diffrax,
}
