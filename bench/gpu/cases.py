"""What `make gpu` times: the training steps, and the contenders that can take each."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torchsde
from torch import Tensor, cuda, nn

import fastsde
from bench import peers, test_jump
from bench.user_models import LatentSDE, PlainGSDE
from bench.workloads import WORKLOADS, Case, Workload
from fastsde.jump import JumpDiffusion

FUSED = ("cuda", "triton")
_WIDE = (Workload("width 256", 256, 101, 7, 256, 2), Workload("width 512", 1024, 101, 7, 512, 2))
_LATENT = Workload("latent SDE", batch=1024, points=101, channels=64, width=128, layers=2)
_JUMP_MLP = Workload("jump block, MLP", batch=1024, points=11, channels=1, width=64, layers=2)
_JUMP_IMAGES = Workload("jump block, images", batch=128, points=11, channels=64, width=16, layers=0)


class Entry(NamedTuple):
    name: str
    # (contender, workload, device) -> one training step
    make: Callable[[str, Workload, str], peers.Work]
    workload: Workload
    contenders: tuple[str, ...]


def entries() -> Iterator[Entry]:
    """Most wanted first, and then fewest steps first, so that a time limit costs the least."""
    workloads = sorted(WORKLOADS.values(), key=lambda workload: workload.points)
    for workload in workloads:
        yield Entry(workload.name, built_in, workload, (*FUSED, "jax", "graph", "torchsde"))
    for workload in workloads:
        # On the others, the built-in model is the yardstick.
        peer = ("torchsde",) if workload.name == "motions" else ()
        yield Entry(f"{workload.name}, user's module", users_module, workload, (*FUSED, *peer))
    yield Entry(_JUMP_MLP.name, jump_with_mlp, _JUMP_MLP, (*FUSED, "torch", "graph"))
    yield Entry(_JUMP_IMAGES.name, jump_on_images, _JUMP_IMAGES, (*FUSED, "torch", "graph"))
    for workload in _WIDE:
        yield Entry(workload.name, built_in, workload, (*FUSED, "torch", "graph"))
    yield Entry(_LATENT.name, latent, _LATENT, (*FUSED, "torchsde"))
    # Last, because a capture that fails may spoil what follows.
    for name in ("motions", "sepsis"):
        yield Entry(f"{name}, in a CUDA graph", built_in_in_a_graph, WORKLOADS[name], FUSED)


def in_a_graph(work: peers.Work) -> peers.Work:
    stream, graph = cuda.Stream(), cuda.CUDAGraph()
    stream.wait_stream(cuda.current_stream())
    with cuda.stream(stream):
        work()
    with cuda.graph(graph, stream=stream):
        work()
    # `work` holds the tensors that the graph reads.
    return lambda work=work: graph.replay()


def built_in(contender: str, workload: Workload, device: str) -> peers.Work:
    case = Case(workload, device)
    if contender == "graph":
        return in_a_graph(peers.plain_loop(case, train=True))
    if contender == "torchsde":
        return peers.with_torchsde(case, train=True)
    if contender != "jax":
        return peers.fused(case, train=True, backend=contender)

    import jax

    if case.y0.is_cuda and jax.default_backend() != "gpu":
        raise RuntimeError("JAX is installed without GPU support.")
    # On a GPU its default is TF32, which the other contenders do not use.
    jax.config.update("jax_default_matmul_precision", "highest")
    return peers.jax_scan(case, train=True)


def built_in_in_a_graph(contender: str, workload: Workload, device: str) -> peers.Work:
    case = Case(workload, device)

    def final_state() -> Tensor:
        return case.model(case.coeffs, case.times, backend=contender)[:, -1]

    return in_a_graph(peers.as_work(final_state, case.model.parameters(), train=True))


def users_module(contender: str, workload: Workload, device: str) -> peers.Work:
    case = Case(workload, device)
    if contender == "torchsde":
        return peers.with_torchsde(case, train=True, sde=PlainGSDE(case))
    return peers.fused(case, train=True, sde=PlainGSDE(case), backend=contender)


def latent(contender: str, workload: Workload, device: str) -> peers.Work:
    dt, y0 = 2.0**-7, torch.randn(workload.batch, 4, device=device)
    ts, end = torch.arange(workload.points, device=device) * dt, (workload.points - 1) * dt
    sde = LatentSDE(ts, len(y0), context=workload.channels, width=workload.width).to(device)
    solve = functools.partial(fastsde.sdeint, backend=contender)

    def evidence() -> Tensor:
        if contender == "torchsde":
            bm = peers.hinted_brownian(y0, end, dt, "euler", extra_channels=1)
            ys, divergence = torchsde.sdeint(sde, y0, ts, bm, "euler", dt, logqp=True)
        else:
            ys, divergence = solve(sde, y0, ts, None, "euler", dt, logqp=True)
        return ys.mean() + divergence.mean()

    return peers.as_work(evidence, sde.parameters(), train=True)


def jump_with_mlp(contender: str, workload: Workload, device: str) -> peers.Work:
    width = workload.width
    drift = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
    return _jump(contender, workload, drift.to(device), (width,), device)


def jump_on_images(contender: str, workload: Workload, device: str) -> peers.Work:
    """With the cheapest drift that has a weight, so that the steps' own kernels show."""
    shape = (workload.channels, workload.width, workload.width)
    return _jump(contender, workload, nn.PReLU().to(device), shape, device)


def _jump(
    contender: str, workload: Workload, drift: nn.Module, shape: tuple[int, ...], device: str
) -> peers.Work:
    start, steps = torch.randn(workload.batch, *shape, device=device), workload.points - 1

    def loop() -> Tensor:
        h = start
        for _ in range(steps):
            h = test_jump.in_pytorch(h, drift(h), "multiplicative", "signed", 1 / steps)
        return h

    if contender == "graph":
        return in_a_graph(peers.as_work(loop, drift.parameters(), train=True))
    block = JumpDiffusion(lambda t, h: drift(h), 1 / steps, **test_jump.NOISY, backend=contender)
    return peers.as_work(lambda: block(start), drift.parameters(), train=True)
