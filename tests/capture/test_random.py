"""Random f and g, from operations that fuse and operations that do not."""

import math

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sdes import SIZE, Custom, assert_equals_torchsde, initial_state

# (sde, t, a, b) -> a new value, all of the state's shape.
FUSABLE = {
    "layer": lambda s, t, a, b: s.layer(a),
    "joined layer": lambda s, t, a, b: s.wide(torch.cat([a, b[:, :1]], 1))[:, 1::3],
    "matmul": lambda s, t, a, b: a @ s.matrix,
    "sum": lambda s, t, a, b: a - 0.5 * b,
    "product": lambda s, t, a, b: a.tanh() * b,
    "quotient": lambda s, t, a, b: a / (1 + b.square()),
    "where": lambda s, t, a, b: torch.where(a > 0.1, b, a),
    "relu": lambda s, t, a, b: a.relu(),
    "softplus": lambda s, t, a, b: F.softplus(a),
    "gelu": lambda s, t, a, b: F.gelu(a),
    "clamp": lambda s, t, a, b: a.clamp(-0.5, 0.7),
    "detach": lambda s, t, a, b: a.detach() + b,
    "in place": lambda s, t, a, b: (a + 1).mul_(0.5).add_(b),
    "row mean": lambda s, t, a, b: a - b.mean(1, keepdim=True),
    "layer norm": lambda s, t, a, b: s.norm(a + s.vector),
    "splice": lambda s, t, a, b: torch.cat([a[:, 1:], b[:, :1]], -1),
    "matvec": lambda s, t, a, b: (a.view(-1, 2, 2).tanh() @ b[:, :2, None]).flatten(1).repeat(1, 2),
    "zeros": lambda s, t, a, b: torch.zeros_like(a),
    "parameter": lambda s, t, a, b: s.vector.expand_as(a),
    "rows of a parameter": lambda s, t, a, b: s.context[2],
    "time": lambda s, t, a, b: torch.full_like(a, t),
    "scale by time": lambda s, t, a, b: a * t.cos(),
    "context": lambda s, t, a, b: s.context[(3.9 * t).long()] * t,
    "cumsum": lambda s, t, a, b: a.cumsum(1) / SIZE,
    "float(t)": lambda s, t, a, b: a * float(t),
    "math of t": lambda s, t, a, b: a + math.cos(t),
    "context by int": lambda s, t, a, b: a * s.context[min(int(4 * t), 3)],
    "softmax": lambda s, t, a, b: a.softmax(-1) + b,
    "transposed layer": lambda s, t, a, b: (s.matrix @ a.T + b.T.sin()).T,
    "vmap": lambda s, t, a, b: torch.vmap(lambda u, v: s.matrix @ u * v.mean())(a, b),
    "branch on t": lambda s, t, a, b: a if t < 0.52 else b,
}
UNFUSABLE = {
    "batch mean": lambda s, t, a, b: a - b.mean(0),
    "rows rolled": lambda s, t, a, b: a.roll(1, 0),
    "sort": lambda s, t, a, b: (a + s.vector).sort(1).values,
    "branch on y": lambda s, t, a, b: a if b[0, 0] > 0.1 else -a,
}
OPERATIONS = FUSABLE | UNFUSABLE

# Each step reads the newest value and an earlier one.
names = st.sampled_from([*FUSABLE] * 3 + [*UNFUSABLE])
recipes = st.lists(st.tuples(names, st.integers(0, 7)), min_size=1, max_size=7)


def follow(recipe):
    def function(sde, t, y):
        values = [y]
        for name, other in recipe:
            values.append(
                OPERATIONS[name](sde, t, values[-1], values[other % len(values)]).contiguous()
            )
        # A gradient that is zero but for rounding would have no scale to be judged by.
        return 0.5 * values[-1].tanh() + 1e-4 * sum(p.sum() for p in sde.parameters())

    return function


@settings(max_examples=150)
@given(
    recipes, recipes, st.sampled_from(["euler", "milstein", "srk"]), st.sampled_from([1, 3, SIZE])
)
def test_every_result_equals_torchsdes(drift, diffusion, method, batch):
    torch.manual_seed(0)
    sde = Custom(follow(drift), follow(diffusion), batch)
    backend = "cpu" if all(name in FUSABLE for name, _ in drift + diffusion) else "auto"
    assert_equals_torchsde(sde, initial_state(batch), method=method, dt=0.3, backend=backend)
