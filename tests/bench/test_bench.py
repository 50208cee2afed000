"""The benchmark's peers solve the same problem as fastsde, and its tables divide the right way."""

import pytest
import torch

from bench import peers, tables
from bench.user_models import MatrixSDE, PlainGSDE
from bench.workloads import Case, Workload
from tests.support import assert_matches


@pytest.fixture
def case():
    """With sigma at zero, so that contenders with different noise agree."""
    case = Case(Workload("tiny", 5, 7, 3, 8, 2))
    for parameter in case.model.diffusion_layers[-1].parameters():
        parameter.detach().zero_()
    return case


@pytest.mark.parametrize("contender", ["torchsde", "loop", "jax", "diffrax"])
def test_peers_reach_the_same_final_state(case, contender):
    if contender in ("jax", "diffrax"):
        pytest.importorskip(contender)
    final = peers.CONTENDERS[contender](case, False)()
    assert_matches(torch.tensor(final.tolist()), peers.fused(case, False)())


def test_the_plain_module_is_the_built_in_model():
    case = Case(Workload("tiny", 5, 7, 3, 8, 2))
    assert_matches(
        *(peers.fused(case, False, sde=sde, seed=1)() for sde in (PlainGSDE(case), None))
    )


@pytest.mark.parametrize("controlled", [False, True])
def test_the_loop_around_a_module_gives_its_gradients(case, controlled):
    sde = MatrixSDE(case, controlled)
    noisy, drifting = (sde.vector, sde.matrix) if controlled else (sde.matrix, sde.vector)
    sde.parameters = drifting.parameters
    for parameter in noisy.parameters():
        parameter.detach().zero_()
    expected = peers.fused(case, True, sde=sde)()
    for work in (peers.module_loop(case, sde), peers.with_torchsde(case, True, sde=sde)):
        for actual, wanted in zip(work(), expected, strict=True):
            assert_matches(actual, wanted)


def test_a_slower_peer_gives_a_ratio_above_one():
    results = tables.Results(
        {"table": "training", "row": "tiny", "column": column, "median": seconds}
        for column, seconds in (("fastsde", 0.002), ("torchsde", 0.1), ("jax", 0.001))
    )
    (table,) = results.all_tables().values()
    assert table.splitlines()[-1].replace(" ", "") == "|tiny|2.0|50|0.50|"


def test_a_cell_timed_in_turns_gets_their_median():
    results = tables.Results(
        {"table": "training", "row": "tiny", "column": column, "median": seconds}
        for turn in ((4, 10), (1, 30), (2, 90))
        for column, seconds in zip(("fastsde", "torchsde"), turn, strict=True)
    )
    assert results.speedups("training") == {"tiny": {"torchsde": 15}}
