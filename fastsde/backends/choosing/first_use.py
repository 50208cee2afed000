"""A GPU backend is trusted only once it has given right answers on that kind of card."""

import functools
import threading
from concurrent.futures import Future

import torch

from fastsde.backends.choosing import registry, trials
from fastsde.device_tables import is_capturing
from fastsde.errors import KernelUnavailableError
from fastsde.precision import allows_tf32

# For the cuda backend: a warp to a row, in blocks of several; tensor cores; and streamed weights,
# since no card has the shared memory for these in float64.
TRIALS: tuple[trials.SolveTrial | trials.JumpTrial, ...] = (
    trials.SolveTrial(torch.float32, batch=301, hidden=29, keep_tape=True),
    trials.SolveTrial(torch.float32, batch=19, hidden=85, keep_tape=True),
    trials.SolveTrial(torch.float64, batch=9, hidden=181, keep_tape=False),
    trials.JumpTrial(torch.float32),
)

_lock = threading.Lock()
# (backend, kind of card, whether TF32 is allowed) -> why it is not to be used, or None.
_faults: dict[tuple[str, str, bool], str | None] = {}


def require_checked(backend: str, device: torch.device) -> None:
    """Raises KernelUnavailableError unless the backend passes the trials, now or earlier."""
    registry.load(backend, device)
    card = _kind_of_card(device)
    key = (backend, card, allows_tf32(device))
    if key not in _faults:
        if is_capturing(device):
            raise KernelUnavailableError(
                f"the {backend} backend has not been checked on {card} yet, and cannot be while a "
                "CUDA graph is captured. Solve once before capturing"
            )
        with _lock:
            if key not in _faults:
                _faults[key] = _find_fault_in_a_new_thread(backend, device)
    if fault := _faults[key]:
        raise KernelUnavailableError(
            f"the {backend} backend failed its check on {card} ({fault}); see `fastsde doctor`"
        )


@functools.cache
def _kind_of_card(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _find_fault_in_a_new_thread(backend: str, device: torch.device) -> str | None:
    """torch keeps its modes by thread: grad, inference, autocast, hooks, fake tensors and more."""
    fault: Future[str | None] = Future()

    def work() -> None:
        try:
            fault.set_result(_find_fault(backend, device))
        except BaseException as error:
            fault.set_exception(error)

    # Not an executor's, which takes no work once the main thread has ended.
    threading.Thread(target=work, name="fastsde check").start()
    return fault.result()


def _find_fault(backend: str, device: torch.device) -> str | None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        # The caller, who waits, may be autograd's one thread for this device.
        with torch.autograd.set_multithreading_enabled(False):
            for trial in TRIALS:
                error = trials.largest_error(trial.run(backend, device))
                if not error <= trials.tolerance(trial.dtype, device):
                    return f"a relative error of {error:.1e} in {trial.dtype}"
    except torch.OutOfMemoryError:
        raise  # It says nothing about the backend, so the next solve checks again.
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
