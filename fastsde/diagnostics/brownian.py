"""One Brownian path for solves on several grids, drawn a window at a time.

A BrownianInterval would serve, but a query across its cells costs more than a fused step.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fastsde.brownian import from_normals


class SharedPath:
    """A `bm` that knows the times it has been extended through, until it is told to forget."""

    def __init__(self, start: float, zeros: Tensor, needs_dU: bool) -> None:
        self.shape = zeros.shape
        self._needs_dU, self._end = needs_dU, start
        # t -> W(t), and the integral of W up to t.
        self._known = {start: (zeros, zeros)}

    def extend(self, times: Tensor) -> None:
        """Draws the path at `times`, which rise from past the last one drawn."""
        last_W, last_integral = self._known[self._end]
        dts = times.diff(prepend=times.new_tensor([self._end])).to(last_W.device)[:, None, None]
        # Drawn in single precision, which is several times faster, and summed in double.
        dtype = torch.complex64 if last_W.is_complex() else torch.float32
        normals = [
            torch.randn(len(times), *self.shape, dtype=dtype, device=last_W.device)
            for _ in range(1 + self._needs_dU)
        ]
        dW, dU = from_normals(normals[0], normals[1] if self._needs_dU else None, dts)
        W = last_W + dW.cumsum(0)
        integral = last_integral + ((W - dW) * dts + dU).cumsum(0) if self._needs_dU else W
        self._known.update(zip(times.tolist(), zip(W, integral, strict=True), strict=True))
        self._end = float(times[-1])

    def forget_all_but(self, times: Iterable[float]) -> None:
        # Copies, since a view would keep its whole window alive.
        kept = {t: self._known[t] for t in (*times, self._end)}
        self._known = {t: (W.clone(), integral.clone()) for t, (W, integral) in kept.items()}

    def __call__(self, t0: Tensor, t1: Tensor, return_U: bool = False) -> Any:
        start, end = float(t0), float(t1)
        (W0, integral0), (W1, integral1) = self._known[start], self._known[end]
        return (W1 - W0, integral1 - integral0 - W0 * (end - start)) if return_U else W1 - W0
