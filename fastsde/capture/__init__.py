"""Turns a user's f and g into functions of symbols, by watching them run."""

from typing import Any

from fastsde.errors import NotFusableError


class BranchChanges(Exception):
    step: int


class Capture:
    functions: Any
    draws: bool
    last_branch: str

    def __init__(self, *args: Any) -> None:
        raise NotFusableError("only unmodified built-in models are fused")

    def noise_channels(self, t: Any) -> int | None:
        return None
