"""The paper's architecture: one SDE and a head on its final state, trained together."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastsde.estimators.common import stamps
from fastsde.estimators.common.base import SDEEstimator
from fastsde.estimators.common.encoding import Encoder, Paths
from fastsde.estimators.common.networks import FinalStateNetwork, Head, make_sde, widen_path_weights
from fastsde.estimators.common.panel import Panel
from fastsde.estimators.common.randomness import SharedBrownian, next_seed
from fastsde.estimators.common.training import Settings, train

_SERIES_AT_ONCE = 256
_STANDARDISING_SERIES = 64

Part = tuple[Panel, np.ndarray]


class FinalStateTraining(SDEEstimator):
    """The part of the classifier and the regressor that serves architecture="paper"."""

    _encoder: Encoder

    def _train_network(self, training: Part, validation: Part | None) -> None:
        self._build()
        examples = self._examples(*training)
        self.history_ = train(
            self.network_,
            self.network_.head.last,
            self._batch_loss,
            examples,
            validation and self._examples(*validation),
            Settings(*(getattr(self, name) for name in Settings._fields)),
            self._seed,
            self._standardising(examples[:3]),
        )

    def _standardising(self, paths: Sequence[Tensor]) -> Callable[[], None]:
        """A function that measures z(T) on a fixed sample of the training series."""
        order = torch.from_numpy(np.random.default_rng(self._seed).permutation(len(paths[0])))
        rows = order[: max(_STANDARDISING_SERIES, len(order) // 10)]
        pieces = [[part[piece] for part in paths] for piece in rows.split(_SERIES_AT_ONCE)]

        @torch.no_grad()
        def measure() -> None:
            generator = torch.Generator().manual_seed(self._seed)
            z = [self._final_states(piece, generator) for piece in pieces]
            self.network_.standardiser.measure(torch.cat(z))

        return measure

    def _make_network(self) -> Any:
        sde = make_sde(
            self.model,
            self._encoder.path_channels,
            self.hidden_channels,
            self.num_layers,
            self.model_options,
        )
        widen_path_weights(sde)
        head = Head(self.hidden_channels, self._output_count(), self.dropout)
        return FinalStateNetwork(sde, head, self.method)

    def _encode(self, X: Panel) -> Paths:
        return self._encoder.encode(X)

    def _examples(self, X: Panel, y: np.ndarray) -> list[Tensor]:
        coeffs, times, ends = self._encode(X)
        return [coeffs, times.expand(len(ends), -1), ends, self._targets(y)]

    def _final_states(self, paths: Sequence[Tensor], generator: torch.Generator) -> Tensor:
        coeffs, times, ends = paths
        times = times if self._encoder.own_times else times[0]
        coeffs, ends = coeffs.to(self.device), ends.to(self.device)
        return self.network_.final_states(coeffs, times, ends, seed=next_seed(generator))

    def _batch_loss(self, batch: Sequence[Tensor], generator: torch.Generator) -> Tensor:
        *paths, targets = batch
        z = self._final_states(paths, generator)
        return self._loss(self.network_(z, generator), targets)

    @torch.no_grad()
    def _network_outputs(self, X: Panel) -> Tensor:
        """The head's output on each sample path: (paths, series, outputs)."""
        network, pieces = self.network_.to(self.device), []
        for start in range(0, len(X), _SERIES_AT_ONCE):
            coeffs, times, ends = self._encode(X.take(np.arange(start, start + _SERIES_AT_ONCE)))
            coeffs, ends = coeffs.to(self.device), ends.to(self.device)
            outputs = [
                network(network.final_states(coeffs, times, ends, bm=bm), torch.Generator())
                for bm in self._brownian_motions(coeffs, self.n_paths)
            ]
            pieces.append(torch.stack(outputs).cpu())
        return torch.cat(pieces, 1).double()

    @torch.no_grad()
    def _network_paths(self, X: Panel, n_paths: int) -> tuple[Tensor, Tensor]:
        """The states (paths, series, steps + 1, hidden) on the grid, and each series' end."""
        coeffs, times, ends = self._encode(X)
        network, coeffs = self.network_.to(self.device), coeffs.to(self.device)
        motions = self._brownian_motions(coeffs, n_paths)
        z = torch.stack([network.states(coeffs, times, bm=bm).cpu() for bm in motions])
        if times.dim() == 1:
            return z, ends
        ends = torch.from_numpy(self._encoder.places(X)[X.lasts] + 1)
        points = max(self._encoder.points, int(ends.max()))
        return stamps.at_whole_times(z, times / self._encoder.dt, points), ends

    def _brownian_motions(self, coeffs: Tensor, count: int) -> list[SharedBrownian]:
        shape = len(coeffs), len(self.network_.standardiser.mean)
        return [
            SharedBrownian(
                range(path % 2, path % 2 + 1), shape, coeffs.device, [self._seed, path // 2]
            )
            for path in range(count)
        ]

    def _targets(self, y: np.ndarray) -> Tensor:
        raise NotImplementedError

    def _output_count(self) -> int:
        raise NotImplementedError

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError
