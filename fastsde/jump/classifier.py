"""The image classifier of Liu et al. (2020): supplement, sections 1.1 and 1.2 and Table 1."""

import math
import numbers
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastsde.jump.block import JumpDiffusion

DOWNSAMPLINGS = ("light", "heavy")
CODINGS = ("scalar", "vector", "null")
PRESETS: dict[str, dict[str, Any]] = {
    "mnist": {"channels": 1, "classes": 10, "width": 64, "downsampling": "light"},
    # Table 1 ends this first block with 256 channels, but gives the blocks after it 64.
    "cifar10": {"channels": 3, "classes": 10, "width": 64, "downsampling": "heavy"},
    "tiny-imagenet": {"channels": 3, "classes": 200, "width": 256, "downsampling": "heavy"},
}


class CodedConvolution(nn.Conv2d):
    """Convolves cat([h, planes]), with the planes done once and not for each sample."""

    def forward(self, h: Tensor, planes: Tensor | None = None) -> Tensor:
        if planes is None:
            return super().forward(h)
        of_state, of_code = self.weight.split([h.shape[1], planes.shape[1]], 1)
        shared = functional.conv2d(planes, of_code, self.bias, padding=self.padding)
        return functional.conv2d(h, of_state, padding=self.padding).add_(shared)


class ConvolutionalDrift(nn.Module):
    """`layers` x (GroupNorm, convolution, ReLU). Each convolution also sees the code of t."""

    def __init__(self, width: int, layers: int, groups: int, coding: str, code_size: int) -> None:
        super().__init__()
        self.coding = coding
        self.code_size = {"scalar": 1, "vector": code_size, "null": 0}[coding]
        self.norms = nn.ModuleList(_norm(groups, width) for _ in range(layers))
        self.convolutions = nn.ModuleList(
            CodedConvolution(width + self.code_size, width, 3, padding=1) for _ in range(layers)
        )

    def code(self, t: Tensor) -> Tensor:
        if self.coding == "scalar":
            return t[None]
        evens = torch.arange(0, self.code_size, 2, dtype=t.dtype, device=t.device)
        angles = t / 100 ** (evens / self.code_size)
        return torch.stack([angles.sin(), angles.cos()], -1).flatten()[: self.code_size]

    def forward(self, t: Tensor, h: Tensor) -> Tensor:
        planes = None
        if self.code_size:
            planes = self.code(t)[None, :, None, None].expand(-1, -1, *h.shape[2:])
        for norm, convolution in zip(self.norms, self.convolutions, strict=True):
            h = convolution(norm(h), planes).relu_()
        return h


class ImageClassifier(nn.Module):
    """A downsampling block, a jump-diffusion block for each scale, and a linear classifier.

    Args:
        channels: Of the images.
        width: The channels of the state.
        downsampling: "light" is one unpadded 3 x 3 convolution. "heavy" is three convolutions,
            through `inner_widths` channels, and divides height and width by 4.
        coding: What the drift is told of t: "scalar" for t itself, "vector" for `code_size`
            sines and cosines of it, or "null" for nothing.
        scales: Block k works on the state pooled by 2^k. Their results are upscaled and added.
        layers: Of each drift.
        groups: Of each GroupNorm, or the greatest divisor that this shares with its channels.
        options: For each `JumpDiffusion`: dt, noise, sigma, jump, jump_rate, jump_scale, backend.
    """

    def __init__(
        self,
        channels: int,
        classes: int,
        *,
        width: int = 64,
        downsampling: str = "light",
        inner_widths: tuple[int, int] = (64, 128),
        coding: str = "scalar",
        code_size: int = 64,
        scales: int = 1,
        layers: int = 3,
        groups: int = 32,
        **options: Any,
    ) -> None:
        super().__init__()
        _check_choice("downsampling", downsampling, DOWNSAMPLINGS)
        _check_choice("coding", coding, CODINGS)
        if len(inner_widths) != 2:
            raise ValueError(f"inner_widths must be two numbers, not {inner_widths!r}.")
        if "seed" in options:
            raise TypeError("A seed would repeat the noise of every pass. Use torch.manual_seed.")
        first, second = inner_widths
        _check_counts(channels=channels, classes=classes, width=width, code_size=code_size)
        _check_counts(scales=scales, layers=layers, groups=groups, inner_widths=min(inner_widths))
        self.channels = channels
        self.smallest_side = 3 if downsampling == "light" else 4
        if downsampling == "light":
            self.downsample = nn.Sequential(nn.Conv2d(channels, width, 3))
        else:
            self.downsample = nn.Sequential(
                *(nn.Conv2d(channels, first, 3, 1, 1), _norm(groups, first), nn.ReLU()),
                *(nn.Conv2d(first, second, 4, 2, 1), _norm(groups, second), nn.ReLU()),
                nn.Conv2d(second, width, 4, 2, 1),
            )
        self.blocks = nn.ModuleList(
            JumpDiffusion(ConvolutionalDrift(width, layers, groups, coding, code_size), **options)
            for _ in range(scales)
        )
        self.pool = nn.Sequential(
            _norm(groups, width), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        )
        self.head = nn.Linear(width, classes)

    @classmethod
    def preset(cls, name: str, **options: Any) -> Self:
        """Table 1's model for "mnist", "cifar10" or "tiny-imagenet", with any option changed."""
        _check_choice("The preset", name, tuple(PRESETS))
        return cls(**(PRESETS[name] | options))

    def forward(self, images: Tensor, passes: int = 1) -> Tensor:
        """Logits, from the pooled features averaged over `passes` draws of the noise."""
        _check_counts(passes=passes)
        self._check_images(images)
        start = self.downsample(images)
        total = sum(self.pool(self._flow(start)) for _ in range(passes))
        return self.head(total / passes)

    @torch.no_grad()
    def predict_proba(self, images: Tensor, passes: int = 10) -> Tensor:
        """(batch, classes) probabilities, with no gradient."""
        return self(images, passes).softmax(-1)

    def _flow(self, start: Tensor) -> Tensor:
        total, coarse = self.blocks[0](start), start
        for block in list(self.blocks)[1:]:
            coarse = functional.avg_pool2d(coarse, 2, ceil_mode=True)
            total = total + functional.interpolate(block(coarse), start.shape[2:])
        return total

    def _check_images(self, images: Tensor) -> None:
        if not (isinstance(images, Tensor) and images.is_floating_point()):
            found = images.dtype if isinstance(images, Tensor) else type(images).__name__
            raise TypeError(f"images must be a floating-point tensor, not {found}.")
        shape = tuple(images.shape)
        if len(shape) != 4 or shape[1] != self.channels or min(shape[2:]) < self.smallest_side:
            raise ValueError(
                f"images must have shape (batch, {self.channels}, height, width) with sides of at "
                f"least {self.smallest_side}, not {shape}."
            )


def _norm(groups: int, channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(math.gcd(groups, channels), channels)


def _check_choice(name: str, value: str, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {allowed}, not {value!r}.")


def _check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral) or count < 1:
            raise ValueError(f"{name} must be a positive integer, not {count!r}.")
