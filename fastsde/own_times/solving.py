"""Takes a stepper through the rows' own steps, and picks each row's outputs from its states."""

import itertools
from typing import Any

import torch
from torch import Tensor

from fastsde import brownian
from fastsde.brownian.seeding import exact_seed
from fastsde.own_times.grid import OwnTimes, Picks
from fastsde.own_times.lookups import picked
from fastsde.single_thread import one_thread
from fastsde.solver.grid import Grid, after_each
from fastsde.solver.noise import Noise
from fastsde.solver.problem import Problem
from fastsde.solver.stepwise import Stepwise


def solve(stepper: Any, problem: Problem) -> tuple[Tensor, list[Tensor]]:
    """The states at each row's times, and the final ones."""
    own, noise = problem.own, OwnNoise(problem)
    assert own is not None
    states = _first_states(stepper, problem, own, noise)
    if not own.grid.steps:
        return states[0].repeat(own.points, 1, 1), states
    if not own.picks:
        solution: tuple[Tensor, list[Tensor]] = stepper.advance(own.grid, states, noise)
        return solution
    parts = []
    for picks in own.picks:
        trajectory, states = stepper.advance(own.grid.piece(*picks[:2]), states, noise)
        parts.append(_picked(trajectory, picks))
    outputs = parts[0] if own.order is None else picked(torch.cat(parts), own.order)
    return outputs.view(own.points, *states[0].shape), states


def _picked(trajectory: Tensor, picks: Picks) -> Tensor:
    pairs = picked(trajectory.flatten(0, 1), picks.places)
    return (pairs.unflatten(0, picks.weights.shape[:2]) * picks.weights).sum(0)


def _first_states(stepper: Any, problem: Problem, own: OwnTimes, noise: Noise) -> list[Tensor]:
    roles = problem.scheme.extra_state
    if not roles or problem.extra_state is not None or not len(problem.y0):
        states: list[Tensor] = stepper.first_states()
        return states
    # With f = g = 0 carried in, a step that ends at each row's start evaluates both there.
    (y0,) = problem.working_states((problem.y0,))
    shapes = problem.state_shapes(stepper.channels)[1:]
    extra = [y0 if role == "y" else y0.new_zeros(x) for role, x in zip(roles, shapes, strict=True)]
    starts, whole = own.grid.on_host.times[0], own.grid
    opening = after_each(torch.stack([starts - starts.abs() / 1024 - 1, starts]))._replace(
        first_step=whole.steps, signature=whole.signature and (whole.signature, "opening")
    )
    _, (_, *extra) = stepper.advance(opening.to(whole.times.device), [y0, *extra], noise)
    return [y0, *extra]


class OwnNoise(Noise):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, True)

    def tables(self, grid: Grid) -> list[Tensor]:
        """Row i of `bm`, over row i's steps. Rows with equal times are asked for together."""
        problem, times = self._problem, grid.on_host.times
        is_opening = grid.first_step >= problem.grid.steps
        # One of ours that answers for a column of times, with each row's own.
        if getattr(self.bm, "_takes_own_times", False) and not is_opening:
            answers = (self.ask(*ends) for ends in itertools.pairwise(times[..., None]))
            return [torch.stack(kind).to(problem.dtype) for kind in zip(*answers, strict=True)]
        shape = (grid.steps, *self.bm.shape)
        tables = [problem.y0.new_zeros(shape, dtype=problem.dtype)]
        tables += [tables[0].clone()] * problem.scheme.needs_dU
        rows_with: dict[tuple[float, ...], list[int]] = {}
        # The opening step comes before any row's start, and needs no noise.
        for row, column in enumerate(() if is_opening else times.T.tolist()):
            rows_with.setdefault(tuple(column), []).append(row)
        for column, rows in rows_with.items():
            if steps := [[step] for step in range(grid.steps) if column[step] < column[step + 1]]:
                edges = torch.tensor(sorted(set(column)), dtype=times.dtype, device="cpu")
                found = brownian.increments(self.bm, edges, problem.scheme.needs_dU)
                for table, part in zip(tables, found, strict=True):
                    table[steps, rows] = part.expand(-1, *shape[1:])[:, rows].to(table.dtype)
        return tables


def stand_in(problem: Problem, channels: int, step: Grid) -> tuple[Any, Grid, Noise]:
    """For a scout, which only watches the calls: the longest of these steps, for all rows."""
    host = step.on_host
    with one_thread():
        times = host.times[:, host.times.diff(dim=0).argmax()]
    shared = host._replace(times=times.contiguous(), signature=None).to(step.times.device)
    noise = Noise(problem._replace(bm=None, seed=exact_seed(0, problem.y0.device)), True)
    return Stepwise(problem, channels).take_steps, shared, noise
