"""What Python made of t is reused in later solves, until something that f can reach changes."""

import dataclasses
import datetime
import enum
import functools
import math
import operator
import types
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
import torchsde

import fastsde
from fastsde.solver.scout import Scout
from tests.capture.test_watching import STEPS, assert_same_history
from tests.sdes import SIZE, Custom, assert_equals_torchsde, named
from tests.support import assert_matches, brownian

pytestmark = pytest.mark.filterwarnings("ignore::fastsde.FallbackWarning")


RATES = {"late": 1.0}


def changes_what_t_picks(sde, turn):
    RATES["late"] = 1.0 + turn
    sde.table, sde.switch = np.array([1.0, 2, 3, 4 + turn, 5]), 0.3 + 0.2 * turn
    sde.stored = [torch.full((SIZE,), i + turn / 2).double() for i in range(5)]
    sde.knots.numpy()[2] = 0.5 - 0.1 * turn
    sde.settings = types.SimpleNamespace(rates=(1, 2, 3 + turn, 4, 5))


@pytest.mark.parametrize(
    "factor",
    named(
        {
            "a global": lambda s, t: RATES["late"] if float(t) > 0.5 else 1.0,
            "a global in a branch": lambda s, t: RATES["late"] if t > 0.5 else 1.0,
            "an array": lambda s, t: s.table[int(4 * t)],
            "a threshold": lambda s, t: 1 + (t.item() > s.switch),
            "a list of tensors": lambda s, t: s.stored[int(4 * t)],
            "a tuple in an object": lambda s, t: s.settings.rates[int(4 * t)],
            "knots": lambda s, t: int(torch.searchsorted(s.knots, t)),
            "a knot in Python": lambda s, t: 1 + (float(t) > s.knots[2].item()),
            "knots in NumPy": lambda s, t: np.interp(float(t), s.knots.numpy(), [1, 2, 0, 2, 1]),
        }
    ),
)
def test_what_python_made_of_t_is_not_kept_past_a_change(factor):
    def make():
        return lambda s, t, y: s.layer(y).tanh() * factor(s, t), lambda: None

    assert_same_history(make, changes_what_t_picks, "cpu", dt=1 / 16)


@functools.cache
def cached_rate(t):
    return RATES["late"] * t


@functools.singledispatch
def dispatched_rate(t):
    raise TypeError


dispatched_rate.register(float, lambda t: RATES["late"] * t)


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


@dataclasses.dataclass
class Growth:
    base: float

    def __pow__(self, t):
        return self.base**t


class Choices:
    table = RATES

    def rate_linear(self, t):
        return RATES["late"] * t


GET_BASE, FIELD, HELD = operator.attrgetter("base"), getattr, Growth(1)
FORMULA = compile("RATES['late'] * t", "formula", "eval")


def weakly_held(base):
    HELD.base = base
    return weakref.proxy(HELD)


# How it is made for a rate of 1 or 2, and how it is read. At t = 0 the rate does not show.
SCHEDULES = {
    "pandas": (lambda k: pd.Series([0.0, k, 1]), lambda x, t: float(x.iloc[int(2 * t)])),
    "a cached function": (lambda k: cached_rate.cache_clear(), lambda x, t: cached_rate(t)),
    "a generic function": (lambda k: dispatched_rate, lambda x, t: x(t)),
    "a partial": (lambda k: functools.partial([math.sin, math.tanh][k - 1]), lambda x, t: x(t)),
    "a read-only mapping": (lambda k: types.MappingProxyType({0: k}), lambda x, t: x[0] * t),
    "an enumeration": (Level, lambda x, t: x * t),
    "a duration": (datetime.timedelta, lambda x, t: x.days * t),
    "an operator": (Growth, lambda x, t: x**t),
    "fields by position": (Growth, lambda x, t: dataclasses.astuple(x)[0] * t),
    "eval": (lambda k: "RATES['late'] * t", lambda x, t: eval(x)),
    "a compiled formula": (lambda k: FORMULA, lambda x, t: eval(x)),
    "getattr by another name": (Growth, lambda x, t: FIELD(x, "BASE".lower()) * t),
    "__getattribute__": (Growth, lambda x, t: x.__getattribute__("BASE".lower()) * t),
    "a view of memory": (lambda k: memoryview(bytearray([k])), lambda x, t: x[0] * t),
    "globals": (lambda k: "rates", lambda x, t: globals()[x.upper()]["late"] * t),
    "a getter": (Growth, lambda x, t: GET_BASE(x) * t),
    "a class's data by a computed name": (
        lambda k: "TABLE",
        lambda x, t: getattr(Choices, x.lower())["late"] * t,
    ),
    "a method by a computed name": (
        lambda k: "linear",
        lambda x, t: getattr(Choices(), f"rate_{x}")(t),
    ),
    "a weak proxy": (weakly_held, lambda x, t: x.base * t),
    "equal tensors": (
        lambda k: (torch.ones(2), torch.full((2,), 1.0 * k)),
        lambda x, t: t * (1 + torch.equal(*x)),
    ),
}


@pytest.mark.parametrize("schedule", named(SCHEDULES))
def test_what_python_made_of_t_is_not_kept_past_a_change_that_is_hard_to_see(schedule):
    build, read = schedule

    def between(sde, turn):
        RATES["late"], sde.schedule = 1 + turn, None
        sde.schedule = build(1 + turn)

    def make():
        return lambda s, t, y: s.layer(y) * read(s.schedule, float(t)), lambda: None

    assert_same_history(make, between, "cpu", solves=2, dt=1 / 8)


class Decay:
    activation, unused = "tanh", pd.DataFrame()

    def eval(self, t):
        return math.exp(-t)


def test_getattr_and_a_method_named_eval_cost_no_further_calls(monkeypatch):
    decay = Decay()
    sde = Custom(lambda s, t, y: getattr(torch, decay.activation)(y) * decay.eval(t))
    assert_equals_torchsde(sde, dt=1 / STEPS, backend="cpu")
    monkeypatch.setattr(Scout, "calls_at", None)
    assert_equals_torchsde(sde, dt=1 / STEPS, backend="cpu")


def test_a_new_context_for_each_batch_takes_no_further_calls(monkeypatch):
    sde = Custom(lambda s, t, y: y.sin() * s.encoded[min(int(5 * t), 3)] + s.listed[int(2 * t)])
    for turn in range(3):
        sde.encoded = torch.randn(4, SIZE, SIZE).double().requires_grad_()
        sde.listed = list(sde.encoded.cos())
        assert_matches(
            *(
                m.sdeint(
                    sde,
                    torch.ones(SIZE, SIZE).double(),
                    [0, 1],
                    brownian(sde.matrix),
                    "euler",
                    0.05,
                )
                for m in (fastsde, torchsde)
            )
        )
        if not turn:
            monkeypatch.setattr(Scout, "calls_at", None)
