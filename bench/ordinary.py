"""Neural ODEs and CDEs as their users write them, and a training step with each library."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchcde
import torchdiffeq
from torch import Tensor, nn

import fastsde

POINTS, CHANNELS = 50, 8


class Row(NamedTuple):
    is_controlled: bool
    method: str
    batch: int = 32
    width: int = 32
    rtol: float = 1e-7
    atol: float = 1e-9

    def __str__(self) -> str:
        tolerance = f" at rtol {self.rtol:g}" * (self.method == "dopri5")
        solver = f"{'cdeint' if self.is_controlled else 'odeint'}, {self.method}{tolerance}"
        return f"{solver}, batch {self.batch}, width {self.width}"


ROWS = [
    Row(False, "rk4"),
    Row(True, "rk4"),
    Row(False, "dopri5"),
    Row(False, "dopri5", rtol=1e-4, atol=1e-6),
    Row(True, "dopri5", rtol=1e-4, atol=1e-6),
    *(Row(kind, "rk4", *shape) for kind in (False, True) for shape in ((256, 64), (1024, 128))),
]


class Field(nn.Module):
    def __init__(self, width: int, is_controlled: bool) -> None:
        super().__init__()
        self.shape = (width, CHANNELS) if is_controlled else None
        self.first = nn.Linear(width, width)
        self.second = nn.Linear(width, width * CHANNELS if is_controlled else width)

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        value = self.second(self.first(z).relu()).tanh()
        return value.view(len(z), *self.shape) if self.shape else value


@functools.lru_cache(maxsize=1)
def inputs(row: Row) -> tuple[Field, Tensor, Tensor, Tensor]:
    """The field, y0, the times, and the coefficients of a random walk."""
    torch.manual_seed(0)
    t = torch.linspace(0, 5, POINTS)
    walk = 0.1 * torch.randn(row.batch, POINTS, CHANNELS).cumsum(1)
    coeffs = fastsde.hermite_cubic_coefficients_with_backward_differences(walk, t)
    return Field(row.width, row.is_controlled), torch.randn(row.batch, row.width), t, coeffs


def training_step(row: Row, is_ours: bool) -> Callable[[], Any]:
    """Without the adjoint, which is the peers' quicker setting."""
    field, y0, t, coeffs = inputs(row)
    solver = {"method": row.method, "rtol": row.rtol, "atol": row.atol}
    if row.is_controlled:
        cdeint = (fastsde if is_ours else torchcde).cdeint
        solve = functools.partial(cdeint, torchcde.CubicSpline(coeffs, t), adjoint=False)
    else:
        solve = (fastsde if is_ours else torchdiffeq).odeint
    weights = list(field.parameters())

    def step() -> Any:
        final = solve(field, y0, t, **solver).select(int(row.is_controlled), -1)
        return torch.autograd.grad(final.square().mean(), weights)

    return step


def diffrax_training_step(row: Row) -> Callable[[], Any]:
    """Jitted whole, with a checkpoint at every step, and the same 3/8 rule for rk4."""
    import diffrax
    import jax
    import jax.numpy as jnp
    import numpy as np

    class ThreeEighths(diffrax.AbstractERK):
        tableau = diffrax.ButcherTableau(
            c=np.array([1 / 3, 2 / 3, 1]),
            b_sol=np.array([1, 3, 3, 1]) / 8,
            b_error=np.zeros(4),
            a_lower=(np.array([1 / 3]), np.array([-1 / 3, 1]), np.array([1.0, -1, 1])),
        )
        interpolation_cls = diffrax.ThirdOrderHermitePolynomialInterpolation.from_k

        def order(self, terms: Any) -> int:
            return 4

    field, *tensors = inputs(row)
    y0, t, coeffs = (jnp.asarray(tensor.numpy()) for tensor in tensors)
    weights = [jnp.asarray(each.detach().t().contiguous().numpy()) for each in field.parameters()]
    is_fixed = row.method == "rk4"
    most = POINTS - 1 if is_fixed else 512

    def loss(weights: list[Any], y0: Any, coeffs: Any) -> Any:
        def slope(time: Any, z: Any, args: None) -> Any:
            value = jnp.tanh(jax.nn.relu(z @ weights[0] + weights[1]) @ weights[2] + weights[3])
            if not row.is_controlled:
                return value
            knot = jnp.clip(jnp.searchsorted(t, time, method="compare_all") - 1, 0, POINTS - 2)
            s, (_, b, two_c, three_d) = time - t[knot], jnp.split(coeffs[knot], 4, -1)
            dX = b + (two_c + three_d * s) * s
            return (value.reshape(*z.shape, CHANNELS) * dX[:, None]).sum(-1)

        steps = diffrax.StepTo(t) if is_fixed else diffrax.PIDController(row.rtol, row.atol)
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(slope),
            ThreeEighths() if is_fixed else diffrax.Dopri5(),
            t[0],
            t[-1],
            None,
            y0,
            saveat=diffrax.SaveAt(t0=True, steps=True) if is_fixed else diffrax.SaveAt(ts=t),
            stepsize_controller=steps,
            adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=most),
            max_steps=most,
            throw=False,
        )
        return jnp.square(solution.ys[-1]).mean(), solution.ys

    function = jax.jit(jax.grad(loss, has_aux=True))
    arguments = (weights, y0, coeffs.transpose(1, 0, 2))
    if not jnp.isfinite(function(*arguments)[1]).all():
        raise RuntimeError(f"diffrax did not finish in {most} steps.")
    return lambda: jax.block_until_ready(function(*arguments))
