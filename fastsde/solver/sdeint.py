"""`sdeint` and `sdeint_adjoint`, with torchsde's signatures."""

import inspect
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# By name, so that they stay torchsde's own under `fastsde.patch()`.
from torchsde import BrownianInterval
from torchsde import sdeint as torchsde_sdeint
from torchsde import sdeint_adjoint as torchsde_sdeint_adjoint

from fastsde.solver import dispatch, equation, grid, logqp, problem

DEFAULT_DT = 1e-3
_SUSPICIOUS_STEPS = 100_000
_ASSUMED_ADAPTIVE_STEPS = 10_000
_OUR_ARGUMENTS = ("backend", "seed", "unused_kwargs")
_AREAS = {"srk": "space-time", "log_ode": "foster"}

Times = Tensor | Sequence[float]
Scalar = float | Tensor
Options = Mapping[str, Any] | None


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
        method: May also be "geometric": Euler-Maruyama on log y, which keeps the sign of y.
        backend: "cpu", "triton" or "cuda" run fused or raise. "torch" uses plain PyTorch
            operations. "auto" fuses where it can, and gives a FallbackWarning where it cannot.
        seed: Fixes the noise when there is no `bm`. By default it is drawn from torch's generator.
    """
    return _eagerly(Call(dict(locals()), adjoint=False))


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
    tensor that f and g use. So the `adjoint_*` arguments matter only where the solve is handed to
    torchsde: with `adaptive=True` or `method="log_ode"`.
    """
    return _eagerly(Call(dict(locals()), adjoint=True))


class Call(NamedTuple):
    """The arguments of one call, by name."""

    arguments: dict[str, Any]
    adjoint: bool

    @staticmethod
    def bind(*args: Any, **kwargs: Any) -> "Call":
        bound = inspect.signature(sdeint).bind(*args, **kwargs)
        bound.apply_defaults()
        return Call(dict(bound.arguments), adjoint=False)

    def reason_for_torchsde(self) -> str | None:
        if self.arguments["adaptive"]:
            return "adaptive=True chooses its steps as it goes"
        return (
            "method='log_ode' needs full Levy areas"
            if self.arguments["method"] == "log_ode"
            else None
        )

    def equation_and_start(self) -> tuple[equation.Equation, Tensor, Tensor]:
        """The SDE, y0 and ts, with logqp's channel added if it was asked for."""
        given = self.arguments
        problem.check_backend(given["backend"])
        y0 = problem.check_initial_state(given["y0"])
        sde = equation.read(given["sde"], y0, given["names"])
        if given["method"] == "geometric" and (given["logqp"] or given["adaptive"]):
            raise ValueError("method='geometric' supports neither logqp nor adaptive steps.")
        if given["logqp"]:
            sde, y0 = logqp.augment(sde, y0)
        return sde, y0, grid.as_times(given["ts"], y0)

    def problem(self) -> problem.Problem:
        given = self.arguments
        sde, y0, ts = self.equation_and_start()
        method = given["method"] or problem.default_method(sde)
        extra = given["extra_solver_state"]
        return problem.Problem(
            sde,
            problem.choose_scheme(sde, method, given["options"], given["bm"]),
            y0,
            grid.with_step(ts, given["dt"], y0.device),
            given["bm"],
            problem.as_seed(given["seed"], y0.device),
            extra_state=None if extra is None else tuple(extra),
            save_memory=self.adjoint,
        )


def _eagerly(call: Call) -> Any:
    # The grid depends on the values of ts, and capture on running f and g: neither can be traced.
    return (torch.compiler.disable(_solve) if torch.compiler.is_compiling() else _solve)(call)


def _solve(call: Call) -> Any:
    given = call.arguments
    if given["unused_kwargs"]:
        warnings.warn(f"sdeint: Unexpected arguments {given['unused_kwargs']}", stacklevel=4)
    if reason := call.reason_for_torchsde():
        return _hand_over(call, reason)
    task = call.problem()
    if task.grid.steps > _SUSPICIOUS_STEPS and given["dt"] is DEFAULT_DT:
        message = f"This solve takes {task.grid.steps:,} steps at the default dt={DEFAULT_DT}."
        dispatch.warn_once(given["sde"], f"{message} Pass a dt that suits ts.", UserWarning)
    trajectory, extra_state = dispatch.solve(task, given["backend"])
    results: list[Any] = list(logqp.separate(trajectory)) if given["logqp"] else [trajectory]
    if given["extra"]:
        results.append(tuple(extra_state))
    return results[0] if len(results) == 1 else tuple(results)


def _hand_over(call: Call, reason: str) -> Any:
    given = call.arguments
    sde, y0, ts = call.equation_and_start()
    grid.check_increasing(ts)
    dt = grid.check_step_size(given["dt"])
    if not given["adaptive"]:
        grid.with_step(ts, given["dt"], y0.device)  # Refuses time that cannot advance.
    dispatch.refuse_if_named(given["backend"], reason)
    arguments = {name: value for name, value in given.items() if name not in _OUR_ARGUMENTS}
    if given["bm"] is None and len(ts) > 1:
        # torchsde would seed its own from NumPy, out of reach of `seed` and torch.manual_seed.
        seed = problem.as_seed(given["seed"], y0.device)
        # Left to guess the step size, it can overflow the stack after one sliver of a step.
        if given["adaptive"]:
            dt = float(ts[-1] - ts[0]) / _ASSUMED_ADAPTIVE_STEPS
        arguments["bm"] = BrownianInterval(
            ts[0],
            ts[-1],
            size=(len(y0), sde.check_by_calling(ts[0], y0, None)),
            dtype=y0.dtype,
            device=y0.device,
            dt=dt,
            entropy=int(problem.random_seed(y0.device) if seed is None else seed) % 2**64,
            levy_area_approximation=_AREAS.get(
                given["method"] or problem.default_method(sde), "none"
            ),
        )
    if given["backend"] == "auto":
        dispatch.warn_once(given["sde"], f"not fused: {reason}. Solving with torchsde.")
    return (torchsde_sdeint_adjoint if call.adjoint else torchsde_sdeint)(**arguments)
