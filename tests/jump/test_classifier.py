"""The image classifier, its example, and the fairness of the jump benchmarks."""

import json

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from bench import jump_mnist
from bench import test_jump as benchmark
from examples import image_classifier as example
from fastsde.jump import ImageClassifier, override
from fastsde.jump.classifier import ConvolutionalDrift
from tests.support import assert_matches, assert_same_solve

TINY = {"width": 6, "inner_widths": (4, 4), "groups": 2, "layers": 1, "dt": 0.5}


def convolutions(module):
    return [
        (layer.in_channels, layer.out_channels, layer.kernel_size[0], layer.stride[0])
        for layer in module.modules()
        if isinstance(layer, nn.Conv2d)
    ]


@pytest.mark.parametrize(
    ("name", "first_block", "side", "classes"),
    [
        ("mnist", [(1, 64, 3, 1)], 6, 10),
        ("cifar10", [(3, 64, 3, 1), (64, 128, 4, 2), (128, 64, 4, 2)], 2, 10),
        ("tiny-imagenet", [(3, 64, 3, 1), (64, 128, 4, 2), (128, 256, 4, 2)], 2, 200),
    ],
)
def test_presets_follow_table_1(name, first_block, side, classes):
    model = ImageClassifier.preset(name, coding="null", dt=1)
    images, width = torch.randn(2, first_block[0][0], 8, 8), first_block[-1][1]
    assert convolutions(model.downsample) == first_block
    assert convolutions(model.blocks) == [(width, width, 3, 1)] * 3
    assert {m.num_groups for m in model.modules() if isinstance(m, nn.GroupNorm)} == {32}
    assert model.downsample(images).shape == (2, width, side, side)
    assert model(images).shape == (2, classes)


@pytest.mark.parametrize("coding", ["scalar", "vector", "null"])
def test_the_drift_convolves_the_state_joined_with_the_code_of_t(coding):
    drift = ConvolutionalDrift(4, 2, 2, coding, 4).double()
    t, h = torch.tensor(0.3).double(), torch.randn(3, 4, 5, 4).double().requires_grad_()
    codes = {"scalar": [t], "vector": [t.sin(), t.cos(), (t / 10).sin(), (t / 10).cos()]}

    def plainly(x):
        planes = [value.expand(3, 1, 5, 4) for value in codes.get(coding, [])]
        for norm, convolution in zip(drift.norms, drift.convolutions, strict=True):
            x = convolution(torch.cat([norm(x), *planes], 1)).relu()
        return x

    assert_same_solve(lambda: drift(t, h), lambda: plainly(h), [h, *drift.parameters()])


def test_each_scale_has_its_own_block_and_resolution():
    model = ImageClassifier(1, 3, scales=3, noise="additive", sigma=0.1, **TINY)
    shapes = []
    for block in model.blocks:
        block.register_forward_hook(lambda _, inputs, result: shapes.append(result.shape[2:]))
    model(torch.randn(2, 1, 11, 10))[:, 0].sum().backward()
    assert shapes == [(9, 8), (5, 4), (3, 2)]
    assert all(block.drift.convolutions[0].weight.grad.any() for block in model.blocks)


def test_a_prediction_averages_passes_with_fresh_noise():
    model = ImageClassifier(1, 3, noise="multiplicative", sigma=1.0, **TINY).eval()
    images = torch.randn(2, 1, 6, 6)
    torch.manual_seed(1)
    logits = torch.stack([model(images) for _ in range(4)])
    torch.manual_seed(1)
    assert_matches(model.predict_proba(images, passes=4), logits.mean(0).softmax(-1))
    assert not torch.equal(logits[0], logits[1])
    with override(model, noise=None):
        assert torch.equal(model(images), model(images))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ImageClassifier.preset("svhn"), "'tiny-imagenet'"),
        (lambda: ImageClassifier(1, 3, coding="time"), "coding must be one of"),
        (lambda: ImageClassifier(1, 3, scales=0), "scales must be a positive integer"),
        (lambda: ImageClassifier(1, 3, seed=1), "manual_seed"),
        (lambda: ImageClassifier(1, 3, **TINY)(torch.ones(2, 8, 8, 1)), r"\(batch, 1, height"),
        (lambda: ImageClassifier(1, 3, **TINY)(torch.ones(2, 1, 8, 8).byte()), "floating-point"),
        (lambda: ImageClassifier(1, 3, **TINY)(torch.ones(2, 1, 8, 8), 0), "passes must be"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def stripes(count):
    """Horizontal or vertical, as a list of bytes with their channels last."""
    lines = torch.randint(256, (count, 8, 1, 3), dtype=torch.uint8).expand(-1, -1, 8, -1)
    return [((x.transpose(0, 1) if i % 2 else x).numpy(), i % 2) for i, x in enumerate(lines)]


def test_the_example_learns_from_any_dataset():
    # At width 6, some initial weights never learn.
    options = TINY | {"width": 16, "epochs": 6, "downsampling": "light"}
    assert example.main(stripes(256), stripes(100), **options) > 0.95


def test_the_experiment_resumes(tmp_path, monkeypatch):
    data = TensorDataset(torch.rand(4, 1, 8, 8), torch.arange(4) % 2)
    monkeypatch.setattr(example, "digits", lambda: (data, data))
    monkeypatch.setattr(jump_mnist, "VARIANTS", {"Tiny": TINY | {"epochs": 1}})
    path = tmp_path / "results.json"
    finished = {jump_mnist.run_name(TINY | {"epochs": 1}, seed): [0.123] * 4 for seed in (0, 2)}
    path.write_text(json.dumps(finished))
    jump_mnist.main(path)
    results = json.loads(path.read_text())
    assert len(results) == 3
    assert all(results[name] == finished[name] for name in finished)


@pytest.mark.parametrize("peer", [benchmark.in_pytorch, benchmark.for_the_compiler])
@pytest.mark.parametrize(("noise", "jump"), dict.fromkeys(benchmark.UPDATES.values()))
def test_the_benchmark_s_peers_make_the_same_update(peer, noise, jump):
    h, f = torch.full((200_000, 1, 1, 1), 2.0), torch.full((200_000, 1, 1, 1), 3.0)
    theirs, ours = (step(h, f, noise, jump) for step in (peer, benchmark.fused))
    assert abs(theirs.mean() - ours.mean()) < 0.01
    assert theirs.std().item() == pytest.approx(ours.std().item(), rel=0.04)


def test_spectral_norm_reaches_the_drift_s_convolutions():
    model = ImageClassifier(1, 3, **TINY)
    convolution = nn.utils.spectral_norm(model.blocks[0].drift.convolutions[0])
    model(torch.randn(2, 1, 6, 6)).square().sum().backward()
    assert convolution.weight_orig.grad.any()


def test_the_example_takes_greyscale_images_among_those_in_colour():
    mixed = [(image[..., 0] if i > 20 else image, n) for i, (image, n) in enumerate(stripes(40))]
    model = example.train(mixed, epochs=1, **TINY)
    assert model.channels == 3
    assert 0 <= example.accuracy(model, mixed[30:]) <= 1
    assert example.as_tensor(torch.full((2, 2), 65535, dtype=torch.uint16).numpy()).max() == 1
