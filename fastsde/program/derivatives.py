"""The derivative table, and reverse-mode differentiation of a graph.

Rules follow PyTorch's at kinks, ties and NaN. They are made of ordinary operations, so their
results can be differentiated again, which Milstein's scheme needs.
"""

import math
from collections.abc import Callable, Collection, Iterable

from fastsde.program.composites import COMPOSITES
from fastsde.program.graph import Graph, Value
from fastsde.program.operations import POINTWISE, transpose_sources

Cotangents = tuple[Value | None, ...]


def _pow(g: Value, y: Value, a: Value, b: Value) -> Cotangents:
    by_base = b.equals(0).choose(0, g * b * a.apply("pow", a, b - 1))
    by_exponent = (a.equals(0) * (b >= 0)).choose(0, y * a.unary("log"))
    return by_base, g * by_exponent


def _larger(g: Value, a: Value, b: Value) -> Cotangents:
    share = a.equals(b).choose(g * 0.5, g)
    return (a < b).choose(0, share), (a > b).choose(0, share)


# (cotangent g, output y, *arguments) -> a cotangent for each argument, None where it is zero.
RULES: dict[str, Callable[..., Cotangents]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * (y / b)),
    "pow": _pow,
    "maximum": lambda g, y, a, b: _larger(g, a, b),
    "minimum": lambda g, y, a, b: _larger(g, b, a),
    "less": lambda g, y, a, b: (None, None),
    "less_equal": lambda g, y, a, b: (None, None),
    "equal": lambda g, y, a, b: (None, None),
    "where": lambda g, y, a, b, c: (None, a.choose(g, 0), a.choose(0, g)),
    "multiply_add": lambda g, y, a, b, c: (g * b, g * a, g),
    "detach": lambda g, y, a: (None,),
    "neg": lambda g, y, a: (-g,),
    "abs": lambda g, y, a: (g * a.unary("sign"),),
    "sign": lambda g, y, a: (None,),
    "floor": lambda g, y, a: (None,),
    "fmod": lambda g, y, a, b: (g, -g * (a / b).unary("trunc")),
    "poisson_count": lambda g, y, a, b: (None, None),
    "sqrt": lambda g, y, a: (g / (2 * y),),
    "exp": lambda g, y, a: (g * y,),
    "expm1": lambda g, y, a: (g * (y + 1),),
    "log": lambda g, y, a: (g / a,),
    "log1p": lambda g, y, a: (g / (a + 1),),
    "sin": lambda g, y, a: (g * a.unary("cos"),),
    "cos": lambda g, y, a: (-g * a.unary("sin"),),
    "erf": lambda g, y, a: (g * (-a * a).unary("exp") * (2 / math.sqrt(math.pi)),),
    "tanh": lambda g, y, a: (g.apply("tanh_slope", y, g),),
    "sigmoid": lambda g, y, a: (g * (1 - y) * y,),
    "softplus": lambda g, y, a: (g.apply("softplus_slope", y, g),),
    "relu": lambda g, y, a: (g.apply("relu_slope", y, g),),
    "relu_slope": lambda g, y, a, b: (None, g.apply("relu_slope", a, g)),
    "softplus_slope": lambda g, y, a, b: (
        (a > 20).choose(0, g * b) * (-a).unary("exp"),
        g.apply("softplus_slope", a, g),
    ),
    "tanh_slope": lambda g, y, a, b: (g * b * a * -2, g.apply("tanh_slope", a, g)),
    **{name: each.derivative for name, each in COMPOSITES.items()},
}


def pull_back(
    graph: Graph,
    seeds: Iterable[tuple[Value, Value]],
    inputs: Collection[int],
    arrays: Collection[int] = (),
) -> dict[int, Value]:
    """Cotangents of the nodes `inputs`, given (output, cotangent) pairs.

    Effects that accumulate the gradients of `arrays` are added to the graph as well.
    """
    active = set(inputs)
    for position, node in enumerate(graph.nodes):
        if not active.isdisjoint(node.args) or any(array in arrays for array in node.arrays):
            active.add(position)

    cotangents: dict[int, Value] = {}

    def accumulate(target: Value, cotangent: Value | None) -> None:
        if cotangent is None or target.position not in active:
            return
        if cotangent.width != target.width:
            cotangent = cotangent.regroup((tuple(range(cotangent.width)),))
        earlier = cotangents.get(target.position)
        cotangents[target.position] = cotangent if earlier is None else earlier + cotangent

    for output, cotangent in seeds:
        accumulate(output, cotangent)
    for position in sorted(active.difference(inputs), reverse=True):
        if position in cotangents:
            args = [graph[arg] for arg in graph.nodes[position].args]
            results = _differentiate(graph[position], args, cotangents[position], arrays)
            for arg, result in zip(args, results, strict=True):
                accumulate(arg, result)
    return {position: cotangents[position] for position in inputs if position in cotangents}


def _differentiate(y: Value, args: list[Value], g: Value, arrays: Collection[int]) -> Cotangents:
    graph = y.graph
    node = graph.nodes[y.position]
    if node.op in POINTWISE:
        return RULES[node.op](g, y, *args)
    if node.op == "regroup":
        return (g.regroup(transpose_sources(node.sources, args[0].width)),)
    if node.op == "take":
        if node.arrays[0] in arrays:
            graph.add("take_gradient", 0, [g, *args], node.arrays, node.detail)
        return (None,)
    if node.op in ("matmul", "row_matmul"):
        (x,), (transposed,) = args, node.detail
        if node.arrays[0] in arrays:
            effect = "weight_gradient" if node.op == "matmul" else "row_matmul_gradient"
            graph.add(effect, 0, [x, g] if transposed else [g, x], node.arrays)
        return (graph.add(node.op, x.width, [g], node.arrays, (not transposed,)),)
    effect = {"load": "load_gradient", "lookup": "lookup_gradient"}[node.op]
    graph.add(effect, 0, [g], node.arrays, node.detail)
    return ()
