"""The case's model in JAX, jitted whole, on JAX's default device."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from torch import Tensor

from bench.workloads import Case

Layers = list[tuple[jax.Array, jax.Array]]

# No run-time checks in diffrax: they call back into Python, and so cannot be cached.
os.environ.setdefault("EQX_ON_ERROR", "nan")
_CACHE = Path.home() / ".cache" / "fastsde" / "jax"


def inputs(case: Case) -> tuple[Any, ...]:
    """Weights, y0 and coefficients. These come time-major, JAX's best layout, at no charge."""

    def convert(tensor: Tensor) -> jax.Array:
        return jnp.asarray(tensor.detach().cpu().contiguous().numpy())

    weights = [
        [(convert(layer.weight.T), convert(layer.bias)) for layer in layers]
        for layers in (case.model.drift_layers, case.model.diffusion_layers)
    ]
    return weights, convert(case.y0), convert(case.coeffs.transpose(0, 1))


def _network(layers: Layers, x: jax.Array) -> jax.Array:
    for depth, (weight, bias) in enumerate(layers):
        x = (jax.nn.relu(x) if depth else x) @ weight + bias
    return jnp.tanh(x)


def _time_code(t: jax.Array) -> jax.Array:
    return jnp.stack([jnp.sin(t), jnp.cos(t)], -1)


def _gamma(
    layers: Layers, coeffs: jax.Array, index: jax.Array, dt: float, z: jax.Array
) -> jax.Array:
    interval = jnp.maximum(index - 1, 0)
    s = (index - interval) * dt
    a, b, two_c, three_d = jnp.split(coeffs[interval], 4, -1)
    path = a + (b + (two_c / 2 + three_d * (s / 3)) * s) * s
    weight, bias = layers[0]
    zeta = (weight[2:], _time_code(index * dt) @ weight[:2] + bias)
    return _network([zeta, *layers[1:]], jnp.concatenate([z, path], -1))


def scan(
    weights: list[Layers], y0: jax.Array, coeffs: jax.Array, key: jax.Array, dt: float
) -> jax.Array:
    indices = jnp.arange(len(coeffs))
    sigma = _network(weights[1], _time_code(indices * dt)) * dt**0.5
    normals = jax.random.normal(key, (len(coeffs), *y0.shape))

    def step(z: jax.Array, now: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        index, scale, normal = now
        return z + z * (_gamma(weights[0], coeffs, index, dt, z) * dt + scale * normal), None

    return jax.lax.scan(step, y0, (indices, sigma, normals))[0]


def diffrax_solve(
    weights: list[Layers], y0: jax.Array, coeffs: jax.Array, key: jax.Array, dt: float
) -> jax.Array:
    import diffrax
    import lineax

    steps = len(coeffs)
    normals = jax.random.normal(key, (steps, *y0.shape)) * dt**0.5

    def index(t: jax.Array) -> jax.Array:
        return jnp.round(t / dt).astype(int)

    def drift(t: jax.Array, z: jax.Array, args: None) -> jax.Array:
        return _gamma(weights[0], coeffs, index(t), dt, z) * z

    def diffusion(t: jax.Array, z: jax.Array, args: None) -> Any:
        return lineax.DiagonalLinearOperator(_network(weights[1], _time_code(t)) * z)

    # Drawn ahead, which is far faster than a VirtualBrownianTree.
    noise = diffrax.ControlTerm(diffusion, lambda t0, t1: normals[index(t0)])
    terms = diffrax.MultiTerm(diffrax.ODETerm(drift), noise)
    adjoint = diffrax.RecursiveCheckpointAdjoint(checkpoints=steps)
    return diffrax.diffeqsolve(
        terms,
        diffrax.Euler(),
        0.0,
        steps * dt,
        dt,
        y0,
        adjoint=adjoint,
        max_steps=steps,
        throw=False,
    ).ys[0]


def keep_compiled(keep: bool) -> None:
    """Whether later runs may reuse what is compiled from now on, which is most of their time."""
    from jax.experimental.compilation_cache import compilation_cache

    jax.config.update("jax_compilation_cache_dir", str(_CACHE) if keep else None)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()


def as_work(solve: Callable[..., jax.Array], case: Case, train: bool) -> Callable[[], Any]:
    def final_state(weights: Any, y0: jax.Array, coeffs: jax.Array, seed: int) -> jax.Array:
        return solve(weights, y0, coeffs, jax.random.key(seed), case.dt)

    function = jax.jit(
        jax.grad(lambda *args: jnp.square(final_state(*args)).mean()) if train else final_state
    )
    arguments, seeds = inputs(case), itertools.count()
    return lambda: jax.block_until_ready(function(*arguments, next(seeds)))
