"""`odeint` and `odeint_adjoint`, with torchdiffeq's signatures."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fastsde.errors import NotFusableError
from fastsde.ode import adaptive, control, fixed
from fastsde.ode.packing import Drift, Packing, State
from fastsde.ode.stepper import METHODS, Ordinary, OrdinaryProblem, Stepper, scheme_for
from fastsde.ode.times import Times
from fastsde.own_times import solving as own_times
from fastsde.precision import working_dtype
from fastsde.schemes.runge_kutta import nudged
from fastsde.solver import adjoint, grid, problem
from fastsde.solver.equation import Equation
from fastsde.solver.reporting import warn
from fastsde.torch_internals import is_transformed, never_compiled

_CALLBACKS = ("callback_step", "callback_accept_step", "callback_reject_step")
_ADJOINT_CALLBACKS = tuple(f"{name}_adjoint" for name in _CALLBACKS)

Options = Mapping[str, Any] | None


def odeint(
    func: Callable[..., Any],
    y0: State,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: Options = None,
    event_fn: None = None,
    backend: str = "auto",
) -> Any:
    """Solves dy/dt = func(t, y) from y0 at t[0], and returns the states at t: (len(t), *y0.shape).

    The arguments and results are torchdiffeq.odeint's.

    Args:
        y0: A tensor of any shape, or a tuple of them, for which the result is a tuple too.
        t: Increasing or decreasing. With fixed steps it may be (points, batch), as for `sdeint`.
        method: "dopri5", which is the default and adapts its steps; or "euler", "midpoint" or
            "rk4", which step through t, or by `options={"step_size": ...}`.
        event_fn: Not implemented.
        backend: As for `sdeint`.
    """
    return solve(func, func, y0, t, rtol, atol, method, options, event_fn, backend)


def odeint_adjoint(
    func: Callable[..., Any],
    y0: State,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: Options = None,
    event_fn: None = None,
    adjoint_rtol: Any = None,
    adjoint_atol: Any = None,
    adjoint_method: str | None = None,
    adjoint_options: Options = None,
    adjoint_params: Iterable[Tensor] | None = None,
    backend: str = "auto",
) -> Any:
    """`odeint`, in little memory even where func cannot be fused.

    The gradient is the exact one of the discrete solve, found by recomputation, and reaches every
    tensor that func uses, or those of `adjoint_params` alone if that is given. No equation is
    solved backwards, so the other `adjoint_*` arguments have no effect.
    """
    solver = (rtol, atol, method, options, event_fn, backend)
    return solve(func, func, y0, t, *solver, is_adjoint=True, adjoint_params=adjoint_params)


def missing_feature(method: Any, event_fn: Any) -> str | None:
    if event_fn is not None:
        return "event_fn is not implemented"
    if method is None or method in METHODS:
        return None
    return f"method={method!r} is not implemented; the methods that are: {', '.join(METHODS)}"


# The steps depend on the values of t, and a record on running func: neither can be traced.
@never_compiled
def solve(
    owner: Any,
    function: Callable[..., Any],
    y0: State,
    t: Tensor,
    rtol: Any,
    atol: Any,
    method: str | None,
    options: Options,
    event_fn: Any,
    backend: str,
    is_adjoint: bool = False,
    adjoint_params: Iterable[Tensor] | None = None,
    is_controlled: bool = False,
) -> Any:
    """`owner` is the user's object, which may have parameters and callbacks.

    `is_controlled`: do as torchcde does, which calls func once more and ignores its callbacks.
    """
    if missing := missing_feature(method, event_fn):
        raise ValueError(f"{missing}. Under fastsde.patch(), such a call goes on to torchdiffeq.")
    problem.check_backend(backend)
    packing = Packing.of(y0)
    parts = y0 if isinstance(y0, tuple) else (y0,)
    if is_own := isinstance(t, Tensor) and t.dim() == 2:
        if any(part.shape[:1] != t.shape[1:] for part in parts):
            shapes = ", ".join(str(tuple(part.shape)) for part in parts)
            raise ValueError(
                f"t has shape {tuple(t.shape)} and the state {shapes}. t must be 1-D, or "
                "(points, batch) for each row's own times, with the batch first in the state."
            )
        packing = packing._replace(rows=t.shape[1])
    times = t if is_own else Times.checked(t, parts[0].device)
    if len(t) == 1 or not any(part.numel() for part in parts):
        same = tuple(part.expand(len(t), *part.shape).clone() for part in parts)
        return same if packing.is_tuple else same[0]
    rows = problem.check_initial_state(packing.packed(parts))
    equation = Ordinary(owner, {"f": Drift(function, packing).f}, "none", "none")
    solver = (packing, times, method or "dopri5", options, (rtol, atol), backend)
    run = functools.partial(
        integrate, equation, *solver, is_adjoint=is_adjoint, is_controlled=is_controlled
    )
    if not is_adjoint:
        return packing.unpacked(run(rows))
    if not is_controlled and (unused := [n for n in _ADJOINT_CALLBACKS if hasattr(owner, n)]):
        warn(f"odeint_adjoint solves no equation backwards, so it never calls {unused[0]}.")
    trajectory, _ = adjoint.with_parameters(
        equation, adjoint_params, lambda states: (run(states[0]), []), [rows], [t]
    )
    return packing.unpacked(trajectory)


def integrate(
    equation: Equation,
    packing: Packing,
    t: Times | Tensor,
    method: str,
    options: Options,
    tolerances: tuple[Any, Any],
    backend: str,
    y0: Tensor,
    is_adjoint: bool = False,
    is_controlled: bool = False,
) -> Tensor:
    """The trajectory of y0's rows. A tensor t is (points, batch): each row's own times."""
    is_adaptive, dtype, own = method == "dopri5", working_dtype(y0.dtype), None
    chosen: Any = _chosen(control.Options if is_adaptive else fixed.Options, method, options)
    callbacks = {} if is_controlled else _callbacks(equation.owner, packing, method)
    if isinstance(t, Tensor):
        if is_adaptive or callbacks:
            what = "Unlike rk4's, the steps of dopri5" if is_adaptive else "Callbacks"
            raise ValueError(f"{what} {fixed.NEED_SHARED_TIMES}")
        own = fixed.own_steps_for(t, chosen, y0)
        steps, start, sign, has_gradient = own.grid, own.starts[0], 1, False
    else:
        if is_adaptive:
            controller = control.Controller(chosen, *tolerances, packing, y0.to(dtype), t.sign)
            # Capture need only know that there are steps to come.
            steps = grid.Grid(t.tensor, t.tensor, t.tensor)
        else:
            given = packing.unpacked(y0) if chosen.grid_constructor else None
            steps = fixed.steps_for(t, chosen, equation.owner, given)
        start, sign = steps.times[0], t.sign
        has_gradient = t.has_gradient or (steps.times.requires_grad and torch.is_grad_enabled())
    perturb = not is_adaptive and bool(chosen.perturb)
    task = OrdinaryProblem(
        equation,
        scheme_for(method, dtype.to_real(), perturb),
        y0,
        steps,
        None,
        None,
        dtype,
        save_memory=is_adjoint,
        method=method,
        control=problem.Control(0, *tolerances, 0) if is_adaptive else None,
        time_like=None if dtype == y0.dtype else y0.new_empty(()),
        own=own,
    )
    start = nudged(start, sign, dtype.to_real()) if perturb else start
    stepper = Stepper(task, backend, start, _obstacle(has_gradient, callbacks), is_controlled)
    if isinstance(t, Tensor):
        trajectory = own_times.solve(stepper, task)[0]
    elif is_adaptive:
        trajectory = adaptive.Search(stepper, t, controller, callbacks).solve()
    else:
        trajectory = fixed.solve(stepper, steps, t, chosen.interp, callbacks.get("callback_step"))
    stepper.finish()
    return trajectory.to(y0.dtype)


def _chosen(kind: Any, method: str, options: Options) -> Any:
    given = dict(options or {})
    known = {name: given.pop(name) for name in list(given) if name in kind._fields}
    # Every method of torchdiffeq's takes a norm.
    given.pop("norm", None)
    if given:
        warn(f"method={method!r}: Unexpected arguments {given}")
    return kind(**known)


def _callbacks(owner: Any, packing: Packing, method: str) -> dict[str, Callable[..., Any]]:
    def on_rows(callback: Any, t0: Tensor, y: Tensor, dt: Tensor) -> None:
        callback(t0, packing.unpacked(y), dt)

    found = [name for name in _CALLBACKS if hasattr(owner, name)]
    if method != "dopri5" and (unused := [name for name in found if name != "callback_step"]):
        warn(f"method={method!r} never calls {' or '.join(unused)}.")
    return {name: functools.partial(on_rows, getattr(owner, name)) for name in found}


def _obstacle(has_gradient: bool, callbacks: Mapping[str, Any]) -> NotFusableError | None:
    if callbacks:
        return NotFusableError(f"func has {next(iter(callbacks))}")
    if has_gradient and not is_transformed():
        return NotFusableError("t requires a gradient", "Pass t.detach() if it needs none.")
    return None
