"""The solve behind a model's `forward`."""

from typing import Any

from torch import Tensor

from fastsde.brownian.seeding import as_seed
from fastsde.own_times import grid as own_times
from fastsde.precision import working_dtype
from fastsde.solver import grid, problem, run
from fastsde.solver.equation import Equation


def solve(
    sde: Equation,
    z0: Tensor,
    times: Tensor,
    method: str,
    dt: float | None,
    bm: Any,
    backend: str,
    seed: Any,
) -> Tensor:
    problem.check_backend(backend)
    if method == "log_ode":
        raise ValueError("method='log_ode' is available through set_X() and sdeint().")
    scheme = problem.choose_scheme(sde, method, None, bm)
    problem.check_brownian(bm, z0)
    own = None
    if times.dim() == 2:
        own = own_times.own_times(grid.host_copy(times).T, dt, z0, z0.device, "times")
        steps = own.grid
    else:
        steps = (
            grid.through(times, z0.device) if dt is None else grid.with_step(times, dt, z0.device)
        )
    task = problem.Problem(
        sde, scheme, z0, steps, bm, as_seed(seed, z0.device), working_dtype(z0.dtype), own=own
    )
    return run.solve(task, backend)[0].transpose(0, 1)
