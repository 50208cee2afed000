import pytest
import torch
from torch import nn

from fastsde.estimators.common.networks import Head
from fastsde.estimators.common.training import Settings, train


def descend(target=None, loss=None, **changes):
    """Two weights fall from 0 at Adam's steady pace. Validation wants the slow one at `target`."""
    network = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(2))
    slow, fast = (nn.init.zeros_(layer.weight) for layer in network)

    def steady(batch, generator):
        return (slow + fast).sum() if network.training else (slow - target).abs().sum()

    settings = Settings(1.0, 3.0, 4, 200, 2, "cpu", False)._replace(**changes)
    data = [torch.zeros(4)]
    wrapped = steady if loss is None else lambda *arguments: loss(steady(*arguments))
    history = train(network, network[1], wrapped, data, target and data, settings, seed=0)
    return slow.item(), fast.item(), history


def test_the_last_layer_learns_faster():
    slow, fast, history = descend(max_epochs=5)
    assert (slow, fast) == pytest.approx((-5, -15), rel=1e-4)
    assert history == {"train_loss": pytest.approx([0, -4, -8, -12, -16], rel=1e-4)}


@pytest.mark.parametrize(
    ("changes", "epochs", "weight"),
    [
        ({}, 5, -3),
        ({"patience": "auto"}, 103, -3),
        ({"patience": None, "max_epochs": 7}, 7, -7),
    ],
)
def test_early_stopping_goes_back_to_the_best_epoch(changes, epochs, weight):
    slow, _, history = descend(target=-3, **changes)
    assert len(history["validation_loss"]) == epochs
    assert slow == pytest.approx(weight, rel=1e-4)


def test_a_batch_that_blows_up_is_skipped():
    factors = iter([1, torch.nan, 1])
    slow, _, _ = descend(loss=lambda value: value * next(factors), max_epochs=3)
    assert slow == pytest.approx(-2, rel=1e-4)


def test_training_that_never_had_a_finite_loss_warns():
    with pytest.warns(RuntimeWarning, match="not finite"):
        descend(loss=lambda value: value * torch.nan, max_epochs=2)


def test_progress_is_shown_only_when_asked_for(capsys):
    descend(max_epochs=2)
    assert not capsys.readouterr().err
    descend(max_epochs=2, verbose=True)
    assert "2/2" in capsys.readouterr().err


def test_dropout_keeps_the_mean_and_stops_in_prediction():
    head, z, generator = Head(8, 1, 0.5), torch.ones(20_000, 8), torch.Generator().manual_seed(0)
    noisy, plain = head(z, generator), head.eval()(z, generator)
    assert noisy.std() > 0.05
    assert plain.std() < 1e-6
    assert noisy.mean().item() == pytest.approx(plain.mean().item(), abs=0.01)
