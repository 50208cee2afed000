"""Many SDEs at several time scales, and a linear readout of their final states."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

import fastsde
from fastsde.estimators.common.encoding import Encoder
from fastsde.estimators.common.panel import Panel
from fastsde.estimators.supervised.filling import Filler
from fastsde.estimators.supervised.members import VIEWS, Member
from fastsde.estimators.supervised.readout import Readout, fit_readout

MOST_POINTS = 4096
_SCALES = 8
# In grid spacings. Readings that are closer have the same time.
_SAME_TIME = 1e-6
# The readout is tuned on this many series, and fitted on all.
_TUNING_SERIES = 2048
# These bound the memory: series in one solve, and their points times their channels.
_SERIES_AT_ONCE, _CELLS_AT_ONCE = 512, 2**21


class Ensemble(nn.Module):
    centre: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, encoder: Encoder, filler: Filler, is_static: np.ndarray) -> None:
        super().__init__()
        self.encoder, self.filler, self.is_static = encoder, filler, is_static
        self.reads_length = False
        self.members: Any = nn.ModuleList()

    @staticmethod
    @torch.no_grad()
    def fit(
        encoder: Encoder,
        training: tuple[Panel, Tensor],
        validation: tuple[Panel, Tensor] | None,
        *,
        seed: int,
        device: str | torch.device,
        verbose: bool,
    ) -> tuple["Ensemble", Readout, np.ndarray]:
        """From series and their targets. Also the readout, and the series that tuned it."""
        panel, targets = training
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(panel))
        count = np.clip(_CELLS_AT_ONCE // (encoder.points * len(encoder.mean)), 2, _SERIES_AT_ONCE)
        x, ends = encoder.on_grid(sample := panel.take(np.sort(order[:count])))
        filler = Filler.fit(x.numpy(), ends.numpy(), rng)
        ensemble = Ensemble(encoder, filler, panel.is_static())
        ensemble.reads_length = bool(ends.max() > ends.min())
        groups, priors = ensemble._draw_members(ensemble._paths(x, ends, sample), ends, rng)
        ensemble.to(device)

        with tqdm(desc="Solving", total=len(panel), unit="series", disable=not verbose) as progress:

            def rows(chosen: np.ndarray) -> tuple[Tensor, Tensor]:
                chosen = np.sort(chosen)
                return ensemble.final_states(panel.take(chosen), progress), targets[chosen]

            tuning, *others = np.split(order, range(_TUNING_SERIES, len(order), _TUNING_SERIES))
            watched = None
            if validation:
                some = np.sort(rng.permutation(len(validation[0]))[:_TUNING_SERIES])
                watched = ensemble.final_states(validation[0].take(some)), validation[1][some]
            rest = map(rows, others) if others else None
            readout = fit_readout(rows(tuning), rest, watched, groups, priors)
        for name in ("centre", "weight", "bias"):
            ensemble.register_buffer(name, getattr(readout, name))
        return ensemble, readout, np.sort(tuning)

    @torch.no_grad()
    def forward(self, panel: Panel) -> Tensor:
        """(series, outputs)."""
        outputs = torch.empty(len(panel), len(self.bias), dtype=torch.float64)
        for rows, z in self._pieces(panel):
            outputs[rows] = (z - self.centre.cpu()) @ self.weight.cpu() + self.bias.cpu()
        return outputs

    def final_states(self, panel: Panel, progress: Any = None) -> Tensor:
        """(series, units of all members)."""
        units = sum(len(member.bias) for member in self.members)
        states = torch.empty(len(panel), units, dtype=torch.float32)
        for rows, z in self._pieces(panel):
            states[rows] = z
            if progress is not None:
                progress.update(len(rows))
        return states

    @torch.no_grad()
    def sample_paths(self, panel: Panel, n_paths: int, units: int) -> tuple[Tensor, Tensor]:
        """(paths, series, steps + 1, units) of the member that reads the values, and the ends."""
        x, ends = self.encoder.on_grid(panel)
        first, paths = self.members[0], self._paths(x, ends, panel)
        chosen = torch.arange(units) * len(first.bias) // units
        weights = {
            name: value if name == "channels" else value[..., chosen]
            for name, value in first.state_dict().items()
        }
        member = Member(first.view, first.spacing, first.seed, weights)
        z = [member.solve(paths, ends, path, every_step=True).cpu() for path in range(n_paths)]
        return torch.stack(z).transpose(1, 2), ends

    def _pieces(self, panel: Panel) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Positions of series of about one length, and their final states."""
        lengths = self.encoder.places(panel)[panel.lasts] + 1
        left = np.argsort(-lengths, kind="stable")
        while len(left):
            longest = lengths[left[0]]
            count = np.clip(_CELLS_AT_ONCE // (longest * (len(self.is_static) + 1)), 1, None)
            # Each solve has a fixed cost, so a few short series do not get their own.
            count = min(count, _SERIES_AT_ONCE, max(64, (2 * lengths[left] > longest).sum()))
            rows, left = np.sort(left[:count]), left[count:]
            x, ends = self.encoder.on_grid(piece := panel.take(rows), least_points=1)
            paths = self._paths(x, ends, piece)
            yield rows, torch.cat([member(paths, ends).cpu() for member in self.members], 1)

    def _paths(self, x: Tensor, ends: Tensor, panel: Panel) -> dict[str, Tensor]:
        """What members read, each as (series, points, channels)."""
        values = torch.from_numpy(self.filler.fill(x.numpy(), ends.numpy()))
        moving = values[..., ~self.is_static]
        slopes = moving.diff(dim=1, prepend=moving[:, :1])
        last = torch.minimum(torch.arange(x.shape[1]), ends[:, None] - 1)
        facts = [values[torch.arange(len(x)), ends - 1][:, None, self.is_static]]
        if self.reads_length:
            facts.append((2 * (ends / self.encoder.points).log()).float()[:, None, None])
        return {
            "values": values,
            "moving": moving,
            "slopes": slopes[torch.arange(len(x))[:, None], last],
            "presence": x[..., ~self.is_static].isfinite().float(),
            "facts": torch.cat(facts, -1),
            **(self._own_readings(panel) if self.encoder.own_times else {}),
        }

    def _own_readings(self, panel: Panel) -> dict[str, Tensor]:
        """Each series at its own stamps, with the time to the next, and how many it has."""
        x, times, counts = self.encoder.on_own_times(panel, _SAME_TIME)
        values = fastsde.linear_interpolation_coeffs(x[..., ~self.is_static], times)
        # Spread like a standardised value. It is 0 from a series' last reading on.
        gaps = times.diff().where(times.diff() > 0, 1).log().float()[..., None] / 2
        return {"readings": torch.cat([values[:, :-1], gaps], -1), "counts": counts}

    def _draw_members(
        self, paths: dict[str, Tensor], ends: Tensor, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Gives each unit's group, and each group's prior weight."""
        widest = max(1, (float(ends.median()) - 1) / 8)
        spacings, repeats = np.unique(
            np.geomspace(1, widest, _SCALES).astype(int), return_counts=True
        )
        keys: list[tuple[str, int, bool]] = []
        for name, view in VIEWS.items():
            is_wanted = view.source in paths and (name != "presence" or self.encoder.intensity)
            if not (is_wanted and paths[view.source].numel()):
                continue
            has_scales = view.taps > 1 and name != "readings"
            scales = zip(spacings, repeats, strict=True) if has_scales else [(1, _SCALES)]
            for spacing, count in scales:
                listening = np.repeat(range(3), np.array(view.units) * count // _SCALES)
                self.members.append(Member.draw(name, int(spacing), listening, paths, ends, rng))
                keys += [(name, kind, spacing**2 > widest) for kind in listening]
        distinct = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        groups = np.array([distinct[key] for key in keys])
        priors = [VIEWS[name].priors[kind] / VIEWS[name].units[kind] for name, kind, _ in distinct]
        return groups, np.bincount(groups) * priors

    def export(self) -> dict[str, Any]:
        return {
            "filler": self.filler,
            "is_static": self.is_static,
            "reads_length": self.reads_length,
            "members": [[m.view, m.spacing, m.seed, dict(m.state_dict())] for m in self.members],
            "readout": dict(self.named_buffers(recurse=False)),
        }

    @staticmethod
    def restore(encoder: Encoder, state: dict[str, Any]) -> "Ensemble":
        ensemble = Ensemble(encoder, Filler(**state["filler"]), state["is_static"])
        ensemble.reads_length = state["reads_length"]
        ensemble.members.extend(Member(*member) for member in state["members"])
        for name, value in state["readout"].items():
            ensemble.register_buffer(name, value)
        return ensemble
