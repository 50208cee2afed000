"""The ways a solve reports that it cannot take the fast path."""


class FallbackWarning(UserWarning):
    """A solve was not fused. Its result is right, but it came more slowly."""


class NotFusableError(ValueError):
    """The SDE or the solver's options cannot be turned into a step program."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        # The rewrite that would fuse, if one is known.
        self.advice = advice


class NotWorthFusingError(NotFusableError):
    """It could be fused, but step by step is quicker. `auto` goes that way without a warning."""


class KernelUnavailableError(RuntimeError):
    """A backend is missing here, or its kernel does not fit or compile."""
