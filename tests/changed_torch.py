"""Imports fastsde beside a torch that was changed, solves, and saves the results and warnings."""

import contextlib
import importlib.util
import pkgutil
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn

NEVER_FUSED = ("batch_norm", "transformed")


def looked_up(source):
    return re.findall(r'_find\("(.+?)"\)', source.read_text())


def place(path):
    owner, name = re.fullmatch(r"(.+)[:.](\w+)", path).groups()
    return pkgutil.resolve_name(owner), name


class Counting(nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, *layers):
        super().__init__()
        self.net, self.calls = nn.Sequential(nn.Linear(3, 3), *layers).double(), 0

    def f(self, t, y):
        self.calls += 1
        return self.net(y).tanh() * t

    def g(self, t, y):
        return 0.3 * y.cos()


class Drift(Counting):
    forward = Counting.f


def solve_all():
    """By name: tensors, and the warnings from two solves."""
    import fastsde

    torch.manual_seed(0)
    y0, ts = torch.randn(4, 3).double(), torch.linspace(0, 1, 5).double()
    coeffs = fastsde.natural_cubic_coeffs(torch.randn(4, 5, 2).double(), ts)

    def with_bm(sde, **options):
        options |= {"size": (4, 3), "dtype": y0.dtype, "levy_area_approximation": "space-time"}
        return fastsde.sdeint(sde, y0, ts, fastsde.BrownianInterval(0, 1, **options), dt=0.1)

    def adjoint(sde):
        return fastsde.sdeint_adjoint(sde, y0, ts, method="euler", dt=0.1, seed=1)

    def transformed(sde):
        bm = fastsde.BrownianInterval(0, 1, (4, 3), y0.dtype)
        return torch.func.grad(lambda y: fastsde.sdeint(sde, y, ts, bm, "euler", 0.3).sum())(y0)

    from fastsde.jump import JumpDiffusion

    cases = {
        "own_bm": (Counting(), with_bm),
        "entropy": (Counting(), lambda sde: with_bm(sde, entropy=1)),
        "adjoint": (Counting(), adjoint),
        "batch_norm": (Counting(nn.BatchNorm1d(3)), adjoint),
        "transformed": (Counting(), transformed),
        "built_in": (fastsde.LNSDE(2, 4).double(), lambda model: model(coeffs, ts, seed=1)),
        "jump": (JumpDiffusion(Drift(), 0.25, "additive", 0.1, seed=1), lambda block: block(y0)),
    }
    found = {}
    for name, (module, solve) in cases.items():
        np.random.seed(0)
        torch.manual_seed(0)
        with warnings.catch_warnings(record=True, action="always") as caught:
            result = solve(module) + solve(module)
        gradients = torch.autograd.grad(result.sum(), [*module.parameters()], allow_unused=True)
        values = [result.detach(), *gradients, *module.buffers(), getattr(module, "calls", 0)]
        found[name] = (values, [str(each.message) for each in caught])
    return found


def main(change, source, output):
    # Only while the names are looked up: a real torch would have changed its own uses too.
    with contextlib.ExitStack() as changes:
        if change == "all_missing":
            for owner, name in map(place, looked_up(Path(source))):
                changes.callback(setattr, owner, name, getattr(owner, name))
                delattr(owner, name)
        else:
            changes.enter_context(mock.patch("torch.UntypedStorage._cdata", 0))
        spec = importlib.util.spec_from_file_location("fastsde.torch_internals", source)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    torch.save(solve_all(), output)


if __name__ == "__main__":
    main(*sys.argv[1:])
