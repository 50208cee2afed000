"""A torch whose private names have gone or changed gives the same numbers, step by step."""

import contextlib
import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fastsde import torch_internals
from tests import changed_torch

SOURCE = Path(torch_internals.__file__)


def fault():
    return runpy.run_path(str(SOURCE))["FAULT"]


def test_this_torch_is_as_expected():
    assert not torch_internals.FAULT


def test_private_names_stand_in_one_module():
    private = re.compile(
        r"\b(torch|forward_ad)(\.\w+)*\._[a-zA-Z]|from torch\b.* import .*\b_[a-z]"
    )
    files = [path for path in SOURCE.parent.rglob("*.py") if private.search(path.read_text())]
    assert files == [SOURCE]


@pytest.mark.parametrize("path", changed_torch.looked_up(SOURCE))
def test_a_missing_name_is_named(path, monkeypatch):
    owner, name = changed_torch.place(path)
    monkeypatch.delattr(owner, name)
    assert name in fault()


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("torch._C:_are_functorch_transforms_active", lambda: False),
        ("torch._C:_DisableFuncTorch", contextlib.nullcontext),
        ("torch._C:_functorch.is_legacy_batchedtensor", lambda tensor: True),
        ("torch._C:_functorch.get_unwrapped", lambda tensor: tensor),
        ("torch._C:_AutoDispatchBelowAutograd", contextlib.nullcontext),
        ("torch._C:DisableTorchFunction", contextlib.nullcontext),
        ("torch._C:_len_torch_dispatch_stack", lambda: 0),
        ("torch._C:_autograd._top_saved_tensors_default_hooks", lambda: None),
        ("torch._C:_functorch.maybe_get_bdim", lambda tensor: 0),
        ("torch._C:_is_fwd_grad_enabled", lambda: True),
        ("torch.autograd.forward_ad:dual_level", contextlib.nullcontext),
        ("torch.overrides:_get_current_function_mode_stack", list),
        ("torch.utils._pytree:tree_leaves", list),
        ("torch:UntypedStorage._cdata", 0),
        ("torch:Tensor._version", 0),
        ("torch:Tensor._base", None),
        ("torch.nn:Module.register_forward_hook", lambda module, hook: None),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_name_that_behaves_otherwise_is_noticed(path, value, monkeypatch):
    monkeypatch.setattr(*changed_torch.place(path), value)
    assert fault()


def test_the_importers_state_is_neither_a_fault_nor_disturbed():
    def doubled(x):
        assert not fault()
        return 2 * x

    x, generator = torch.ones(2, requires_grad=True), torch.get_rng_state()
    with warnings.catch_warnings(action="error"):
        checkpoint(doubled, x, use_reentrant=False).sum().backward()
        torch.func.vmap(doubled)(x)
        for scope in (torch.inference_mode, torch.autograd.forward_ad.dual_level):
            with scope(), torch.device("meta"):
                doubled(x)
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize("change", ["all_missing", "one_altered"])
def test_solves_go_step_by_step_to_the_same_numbers(change, tmp_path):
    command = [sys.executable, "-m", "tests.changed_torch", change, SOURCE, tmp_path / "found.pt"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1])
    found = torch.load(tmp_path / "found.pt")
    for name, (values, messages) in changed_torch.solve_all().items():
        assert len(messages) == (name in changed_torch.NEVER_FUSED)
        torch.testing.assert_close(found[name][0], values, rtol=1e-9, atol=1e-11, msg=name)
        (message,) = found[name][1]
        assert "has changed internals" in message
