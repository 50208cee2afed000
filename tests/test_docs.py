"""Runs the Python examples of the manual, and the scripts that compare the libraries."""

import re
import textwrap
from pathlib import Path

import pytest
import torch
from torch import nn

import fastsde
from examples import basic_motions, latent_sde, sde_gan
from fastsde.estimators import NeuralSDEForecaster, NeuralSDEImputer

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
# The tutorial's examples need its shell commands, so tests/commands runs both together.
PAGES = [
    page
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
    if page.name != "tutorial.md" and EXAMPLE.search(page.read_text())
]


class ReadersOwn(nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self):
        super().__init__()
        self.drift = nn.Linear(3, 3)

    def f(self, t, y):
        return self.drift(y).tanh()

    def g(self, t, y):
        return 0.1 * y


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """What the pages expect a reader to bring. They make their own imports."""
    monkeypatch.chdir(tmp_path)
    Path("visits.csv").write_text(
        "id,time,pulse,notes,label\n"
        "a,01/02/2024,60,,well\na,02/02/2024,62,tired,well\n"
        "b,01/02/2024,90,,ill\nb,03/02/2024,95,,ill\n"
    )
    for slow in (NeuralSDEForecaster, NeuralSDEImputer):
        defaults = slow.__init__.__kwdefaults__
        monkeypatch.setitem(defaults, "max_epochs", 1)
        monkeypatch.setitem(defaults, "hidden_channels", 4)
    return {"sde": ReadersOwn(), "y0": torch.ones(4, 3), "ts": torch.linspace(0, 1, 3)}


@pytest.fixture
def patches_undone(monkeypatch):
    """A page may leave torchsde patched, which would have later tests compare us with ourselves."""
    made, make = [], fastsde.patch
    monkeypatch.setattr(fastsde, "patch", lambda: made.append(make()) or made[-1])
    yield
    for patch in made:
        patch.undo()


@pytest.mark.usefixtures("patches_undone")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, reader):
    text = page.read_text()
    for example in EXAMPLE.finditer(text):
        # Padded, so that a traceback names the page's own line.
        code = "\n" * text.count("\n", 0, example.start(2)) + textwrap.dedent(example[2])
        exec(compile(code, page, "exec"), reader)


@pytest.mark.parametrize("example", [latent_sde, sde_gan], ids=["latent_sde", "sde_gan"])
def test_a_worked_example_fuses_draws_and_times_both_libraries(
    example, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(example, "POINTS", 4)
    monkeypatch.setattr(example, "TIMES", example.TIMES[:4])
    example.main(steps=2, picture=tmp_path / "picture.svg")  # a FallbackWarning is an error
    assert re.search(r"fastsde \d+ ms, torchsde \d+ ms", capsys.readouterr().out)
    assert "Held-out data" in (tmp_path / "picture.svg").read_text()


def test_the_plain_training_loop_learns_and_times_both_libraries(monkeypatch, capsys):
    monkeypatch.setattr(basic_motions, "EPOCHS", 60)
    assert basic_motions.main() > 0.7
    assert re.search(r"Speed-up over torchsde: \d+ times", capsys.readouterr().out)
