"""`sdeint` and `sdeint_adjoint`, with torchsde's signatures."""

import inspect
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

# By name, so that they stay torchsde's own under `fastsde.patch()`.
from torchsde import sdeint as torchsde_sdeint
from torchsde import sdeint_adjoint as torchsde_sdeint_adjoint

from fastsde import brownian
from fastsde.brownian import seeding
from fastsde.errors import NotFusableError
from fastsde.own_times import grid as own_times
from fastsde.precision import working_dtype
from fastsde.solver import adjoint, equation, grid, logqp, problem, run
from fastsde.solver.problem import Problem
from fastsde.solver.reporting import report, warn, warn_once
from fastsde.torch_internals import never_compiled

DEFAULT_DT = 1e-3
_SUSPICIOUS_STEPS = 100_000
LOG_ODE = "method='log_ode' needs full Levy areas"

Times = Tensor | Sequence[float]
Scalar = float | Tensor
Options = Mapping[str, Any] | None
# Those of `sdeint` or `sdeint_adjoint`, by name.
Arguments = types.SimpleNamespace


def sdeint(
    sde: Any,
    y0: Tensor,
    ts: Times,
    bm: Any = None,
    method: str | None = None,
    dt: Scalar = DEFAULT_DT,
    adaptive: bool = False,
    rtol: Scalar = 1e-5,
    atol: Scalar = 1e-4,
    dt_min: Scalar = 1e-5,
    options: Options = None,
    names: Mapping[str, str] | None = None,
    logqp: bool = False,
    extra: bool = False,
    extra_solver_state: Sequence[Tensor] | None = None,
    *,
    backend: str = "auto",
    seed: int | None = None,
    **unused_kwargs: Any,
) -> Any:
    """Solves the SDE from y0 at ts[0], and returns the states at ts: (len(ts), batch, channels).

    The arguments and results are torchsde.sdeint's, with these additions.

    Args:
        ts: May also be (points, batch): row i is then solved as if alone, on ts[:, i]. A row that
            has ended repeats its last time. f and g still get a scalar t.
        method: May also be "geometric": Euler-Maruyama on log y, which keeps the sign of y.
        backend: "cpu", "triton" or "cuda" run fused or raise. "torch" uses plain PyTorch
            operations. "auto" fuses where it can, and gives a FallbackWarning where it cannot.
        seed: Fixes the noise when there is no `bm`. By default it is drawn from torch's generator.
    """
    return _solve(Arguments(**locals()), False)


def sdeint_adjoint(
    sde: Any,
    y0: Tensor,
    ts: Times,
    bm: Any = None,
    method: str | None = None,
    adjoint_method: str | None = None,
    dt: Scalar = DEFAULT_DT,
    adaptive: bool = False,
    adjoint_adaptive: bool = False,
    rtol: Scalar = 1e-5,
    adjoint_rtol: Scalar = 1e-5,
    atol: Scalar = 1e-4,
    adjoint_atol: Scalar = 1e-4,
    dt_min: Scalar = 1e-5,
    options: Options = None,
    adjoint_options: Options = None,
    adjoint_params: Iterable[Tensor] | None = None,
    names: Mapping[str, str] | None = None,
    logqp: bool = False,
    extra: bool = False,
    extra_solver_state: Sequence[Tensor] | None = None,
    *,
    backend: str = "auto",
    seed: int | None = None,
    **unused_kwargs: Any,
) -> Any:
    """`sdeint`, in memory that grows as the square root of the number of steps.

    The gradient is the exact one of the discrete solve, found by recomputation, and reaches every
    tensor that f and g use, or those of `adjoint_params` alone if that is given. The other
    `adjoint_*` arguments matter only with `method="log_ode"`, which is handed to torchsde.
    """
    return _solve(Arguments(**locals()), True)


def arguments(*args: Any, **kwargs: Any) -> Arguments:
    """What `sdeint` would make of these."""
    bound = inspect.signature(sdeint).bind(*args, **kwargs)
    bound.apply_defaults()
    return Arguments(**bound.arguments)


def check(given: Arguments, save_memory: bool = False) -> Problem:
    problem.check_backend(given.backend)
    y0 = problem.check_initial_state(given.y0)
    sde = equation.read(given.sde, y0, given.names, given.logqp)
    if given.method == "geometric" and (given.logqp or given.adaptive):
        raise ValueError("method='geometric' supports neither logqp nor adaptive steps.")
    own = own_times.of_arguments(given, y0)
    ts, time_like, time_device = grid.as_given_times(given.ts.new_zeros(1) if own else given.ts, y0)
    method = given.method or problem.default_method(sde)
    scheme = problem.choose_scheme(sde, method, given.options, given.bm)
    problem.check_brownian(given.bm, y0)
    control = None
    if given.adaptive:
        control = problem.as_control(
            grid.check_step_size(given.dt), given.rtol, given.atol, given.dt_min
        )
    extra = given.extra_solver_state
    steps = grid.checked_through if control else lambda t, on: grid.with_step(t, given.dt, on)
    return Problem(
        sde,
        scheme,
        pad(y0, (0, 1)) if given.logqp else y0,
        own.grid if own else steps(ts, time_device),
        given.bm,
        seeding.as_seed(given.seed, y0.device),
        working_dtype(y0.dtype),
        None if extra is None else tuple(extra),
        save_memory,
        method,
        control,
        time_like,
        own,
    )


# The grid depends on the values of ts, and a record on running f and g: neither can be traced.
@never_compiled
def _solve(given: Arguments, is_adjoint: bool) -> Any:
    if given.unused_kwargs:
        warn(f"sdeint: Unexpected arguments {given.unused_kwargs}")
    task = check(given, save_memory=is_adjoint)
    if task.grid.steps > _SUSPICIOUS_STEPS and given.dt is DEFAULT_DT and not given.adaptive:
        message = f"This solve takes {task.grid.steps:,} steps at the default dt={DEFAULT_DT}."
        warn_once(given.sde, f"{message} Pass a dt that suits ts.", UserWarning)
    if given.method == "log_ode":
        return _hand_over(given, is_adjoint, task)
    if is_adjoint:
        trajectory, extra_state = adjoint.with_parameters(
            task.equation,
            given.adjoint_params,
            lambda states: run.solve(
                task._replace(y0=states[0], extra_state=tuple(states[1:]) or None), given.backend
            ),
            [task.y0, *(task.extra_state or ())],
        )
    else:
        trajectory, extra_state = run.solve(task, given.backend)
    results: list[Any] = list(logqp.separate(trajectory)) if given.logqp else [trajectory]
    if given.extra:
        results.append(tuple(extra_state))
    return results[0] if len(results) == 1 else tuple(results)


def _hand_over(given: Arguments, is_adjoint: bool, task: Problem) -> Any:
    report(given.sde, given.backend, NotFusableError(LOG_ODE), "Solving with torchsde")
    ours = ("backend", "seed", "unused_kwargs")
    theirs = {name: value for name, value in vars(given).items() if name not in ours}
    y0, times = task.y0, task.grid.on_host.times
    if given.bm is None and task.grid.steps:
        # torchsde would seed its own from NumPy, out of reach of `seed` and torch.manual_seed.
        seed = int(seeding.random_seed(y0.device) if task.seed is None else task.seed)
        channels = {"diagonal": y0.shape[1], "scalar": 1}.get(task.equation.noise_type)
        size = (len(y0), channels or task.equation.check_by_calling(task.first_time(), y0, None))
        theirs["bm"] = brownian.seeded(
            seed,
            float(times[0]),
            float(times[-1]),
            size,
            y0.dtype,
            y0.device,
            levy_area_approximation="foster",
        )
    if not is_adjoint:
        return torchsde_sdeint(**theirs)
    if given.adjoint_params is not None:
        theirs["adjoint_params"] = tuple(given.adjoint_params)
    if adjoint.leaves_out(task.equation, adjoint.parameters(given.sde, theirs["adjoint_params"])):
        message = (
            "f or g uses a tensor that is not in adjoint_params, so log_ode gives it no gradient."
        )
        warn_once(given.sde, f"{message} Add it, or use sdeint.", UserWarning)
    return torchsde_sdeint_adjoint(**theirs)
