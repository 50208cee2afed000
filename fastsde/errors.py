"""The ways a solve reports that it cannot take the fast path."""


class FallbackWarning(UserWarning):
    """A solve was not fused. Its result is right, but it came more slowly."""


class NotFusableError(ValueError):
    """The SDE or the solver's options cannot be turned into a step program."""

    def __init__(self, reason: str, advice: str = "", is_located: bool = False) -> None:
        super().__init__(reason)
        self.advice = advice
        # Whether the reason already names a line of the user's code.
        self.is_located = is_located


class KernelUnavailableError(RuntimeError):
    """A backend is missing here, or its kernel does not fit or compile."""
