"""The Brownian motions that users build: torchsde's classes, with our noise where it suits."""

import functools
import math
import warnings
from typing import Any

import numpy as np
import torch
import torchsde
from torch import Tensor
from torchsde.settings import LEVY_AREA_APPROXIMATIONS

from fastsde.brownian import span, tree
from fastsde.brownian.path import Path
from fastsde.brownian.seeding import random_entropy
from fastsde.torch_frames import differing_members
from fastsde.torch_internals import transforms_active

Scalar = float | Tensor

_AREAS = tuple(LEVY_AREA_APPROXIMATIONS.all())
_SMALLEST_POOL = 4
# The fields that a pickle carries as they are.
_PLAIN_FIELDS = (
    *("_start", "_end", "_size", "_dtype", "_device", "_entropy", "_levy_area_approximation"),
    *("_dt", "_tol", "_pool_size", "_cache_size", "_halfway_tree", "_have_H", "_have_A"),
    *("_w_h", "_top_a_seed", "_average_dt", "_tree_dt", "_num_evaluations"),
)


class Seed(int):
    """The entropy of a path of our noise. Passed back as `entropy`, it selects that noise again."""


class _StandsForItsBase:
    """Makes isinstance accept the objects that torchsde made, too."""

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        if _StandsForItsBase in cls.__bases__ and cls.__bases__[-1] in other.__mro__:
            return True
        return NotImplemented


class BrownianInterval(_StandsForItsBase, torchsde.BrownianInterval):
    """torchsde.BrownianInterval, which a fused solve can draw inside its kernel.

    With `entropy`, `W`, `H`, `tol` or `halfway_tree`, the values are torchsde's own. Otherwise the
    path is made of the kernels' noise, under a seed from NumPy's global generator.
    """

    # None where the values are torchsde's.
    _path: Path | None = None

    def __init__(
        self,
        t0: Scalar = 0.0,
        t1: Scalar = 1.0,
        size: tuple[int, ...] | None = None,
        dtype: torch.dtype | None = None,
        device: str | torch.device | None = None,
        entropy: int | None = None,
        dt: Scalar | None = None,
        tol: Scalar = 0.0,
        pool_size: int = 8,
        cache_size: int | None = 45,
        halfway_tree: bool = False,
        levy_area_approximation: str = "none",
        W: Tensor | None = None,
        H: Tensor | None = None,
    ) -> None:
        self._dtype = torch.get_default_dtype() if dtype is None else dtype
        self._device = torch.device("cpu") if device is None else device
        is_ours = (
            (entropy is None or isinstance(entropy, Seed))
            and (W is None and H is None and tol == 0 and not halfway_tree)
            and self._dtype in (torch.float32, torch.float64)
            and torch.device(self._device).type in ("cpu", "cuda")
            and all(map(_is_finite_number, (t0, t1, 0 if dt is None else dt)))
            and float(t0) <= float(t1)
            and all(isinstance(length, int | np.integer) and length > 0 for length in size or ())
            and levy_area_approximation in _AREAS
            and pool_size >= _SMALLEST_POOL
            # torchsde's draws differ by member, as vmap has been asked.
            and not (entropy is None and differing_members())
        )
        if entropy is None:
            entropy = Seed(random_entropy()) if is_ours else random_entropy()
        if size is None or not is_ours:
            # This also refuses whatever torchsde refuses, in its words.
            arguments = (t0, t1, size, dtype, device, entropy, dt, tol, pool_size, cache_size)
            super().__init__(*arguments, halfway_tree, levy_area_approximation, W, H)
            return
        self._start, self._end, self._size = float(t0), float(t1), tuple(size)
        self._entropy = entropy
        self._dt, self._tol = None if dt is None else float(dt), tol
        self._pool_size, self._cache_size, self._halfway_tree = pool_size, cache_size, halfway_tree
        self._levy_area_approximation = area = levy_area_approximation
        self._have_H, self._have_A = area != "none", area in ("davie", "foster")
        self._round: Any = float
        # A float32 solve's grid ends on these, so they stand for t0 and t1.
        rounded = span.as_float32 if self._dtype == torch.float32 else float
        self._ends = min(self._start, rounded(self._start)), max(self._end, rounded(self._end))
        size = tuple(map(int, size))
        self._path = Path(
            int(self._entropy), size, self._dtype, torch.device(self._device), area, cache_size
        )

    def __call__(
        self, ta: Scalar, tb: Scalar | None = None, return_U: bool = False, return_A: bool = False
    ) -> Any:
        if tb is None:
            name = type(self).__name__
            message = f"{name} is optimised for interval-based queries, not point evaluation."
            warnings.warn(message, stacklevel=2)
            ta, tb = self._start, ta
        ta, tb = span.within(self, float(ta), float(tb))
        if self._path is None and (return_A or not tree.IS_KNOWN):
            is_resolved = self._round(ta) < self._round(tb)
            return super().__call__(ta, tb if is_resolved else ta, return_U, return_A)
        results: tuple[Tensor | None, ...] = self._ask(ta, tb, return_U and self._have_H)
        if return_U and not self._have_H:
            results += (None,)
        if return_A:
            results += (self._area(ta, tb),)
        return results if return_U or return_A else results[0]

    def display_binary_tree(self) -> None:
        if self._path is None:
            super().display_binary_tree()
            return
        print(f"({self._start}, {self._end})")
        for part in self._path.outline():
            print(f"{' ' * (part.depth + 1)}({part.start}, {part.end})")

    def _ask(self, ta: float, tb: float, needs_U: bool) -> tuple[Tensor, ...]:
        """(W,) or (W, U), in memory of their own."""
        if self._path is None:
            return self._reader.ask(ta, tb, needs_U)
        ta, tb = span.within(self, ta, tb)
        if ta == tb:
            return tuple(self._zeros(self._size) for _ in range(1 + needs_U))
        return self._path.increment(self._on_path(ta), self._on_path(tb), needs_U)

    def _area(self, ta: float, tb: float) -> Tensor | None:
        if self._path is None or not self._have_A:
            return None
        if ta == tb:
            return self._zeros((*self._size, *self._size[-1:]))
        if len(self._size) < 2:
            return self._zeros(self._size)
        return self._path.area(self._on_path(ta), self._on_path(tb))

    def _lay(self, times: Tensor) -> int | None:
        """`Path.lay` for a grid. None too if the grid leaves the span, or is not increasing."""
        if self._path is None or len(times) < 2:
            return None
        is_wrapped = transforms_active()
        # Adding 0.0 also turns -0.0 into 0.0, whose bytes differ.
        values = np.add(times.tolist() if is_wrapped else times.numpy(), 0.0, dtype=np.float64)
        first, second, last_but_one, last = values[[0, 1, -2, -1]].tolist()
        if not (self._ends[0] <= first and last <= self._ends[1]):
            return None
        if not (self._start < second and last_but_one < self._end):
            return None
        if not (values[1:] > values[:-1]).all():
            return None
        values[0], values[-1] = self._on_path(first), self._on_path(last)
        return self._path.lay(values)

    def _on_path(self, t: float) -> float:
        return self._ends[0] if t <= self._start else self._ends[1] if t >= self._end else t + 0.0

    def _zeros(self, size: tuple[int, ...]) -> Tensor:
        return torch.zeros(size, dtype=self._dtype, device=self._device)

    @functools.cached_property
    def _reader(self) -> tree.Reader:
        return tree.Reader(self)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in _PLAIN_FIELDS if hasattr(self, name)}
        if self._path is None:
            state["midways"] = self._reader.midways()
        return state | {name: value for name, value in vars(self).items() if name != "_reader"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        midways = fields.pop("midways", None)
        self._round = float
        if midways is not None:
            # For its rounding, its cache and an empty tree. The fields then replace the rest.
            super().__init__(size=(), entropy=0, tol=state["_tol"], cache_size=state["_cache_size"])
        for name, value in fields.items():
            setattr(self, name, value)
        if midways is not None:
            self._reader.regrow(midways)


class BrownianTree(_StandsForItsBase, torchsde.BrownianTree):
    """torchsde.BrownianTree, with the same values. An interval shorter than `tol` gives zeros."""

    @functools.wraps(torchsde.BrownianTree.__init__, assigned=())  # type: ignore[misc]
    def __init__(
        self,
        t0: Scalar,
        w0: Tensor,
        t1: Any = None,
        w1: Any = None,
        entropy: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        entropy = random_entropy() if entropy is None else entropy
        super().__init__(t0, w0, t1, w1, entropy, *args, **kwargs)
        made: Any = self._interval  # type: ignore[has-type]
        self._interval = BrownianInterval(
            made._start,
            made._end,
            entropy=made.entropy,
            tol=made.tol,
            pool_size=made.pool_size,
            halfway_tree=True,
            W=made._w_h[0],
            H=made._w_h[1],
        )


def brownian_interval_like(
    y: Tensor,
    t0: Scalar = 0.0,
    t1: Scalar = 1.0,
    size: tuple[int, ...] | None = None,
    dtype: torch.dtype | None = None,
    device: str | torch.device | None = None,
    **kwargs: Any,
) -> BrownianInterval:
    """A BrownianInterval whose size, dtype and device default to those of `y`."""
    size = y.shape if size is None else size
    device = y.device if device is None else device
    return BrownianInterval(t0, t1, size, dtype or y.dtype, device, **kwargs)


def seeded(seed: int, *args: Any, **kwargs: Any) -> BrownianInterval:
    """A BrownianInterval of our noise under a kernel's 64-bit seed. NumPy's state is not used."""
    return BrownianInterval(*args, entropy=Seed(seed % 2**64), **kwargs)  # type: ignore[misc]


def _is_finite_number(x: Any) -> bool:
    is_number = isinstance(x, int | float) or (isinstance(x, Tensor) and x.numel() == 1)
    return is_number and math.isfinite(x)
