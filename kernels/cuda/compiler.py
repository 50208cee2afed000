"""CUDA C++ to machine code, with NVRTC and a cache on disk. It needs no GPU."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from fastsde.errors import KernelUnavailableError
from fastsde.files import replacing

_OPTIONS = ("-std=c++17", "--fmad=false")


def cache_folder() -> Path:
    if folder := os.environ.get("FASTSDE_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fastsde"


def version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise KernelUnavailableError(
            "the cuda backend needs NVRTC, which comes with PyTorch's CUDA builds for Linux "
            f"({str(error).splitlines()[0]}). Install fastsde's `cuda` extra"
        ) from error
    return major, minor


def compiled(text: str, capability: int) -> bytes:
    """A cubin; or PTX, for the driver to finish, if the card is newer than NVRTC."""
    key = hashlib.sha256(repr((text, capability, version(), _OPTIONS)).encode()).hexdigest()
    path = cache_folder() / "cuda" / key
    # The cache only saves time, so one that cannot be read or written stops nothing.
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    image = _compile(text, capability)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(hashlib.sha256(image).digest() + image)
    return image


def _compile(text: str, capability: int) -> bytes:
    known = _checked(nvrtc.nvrtcGetSupportedArchs())
    if capability < min(known):
        raise KernelUnavailableError(
            f"NVRTC {version()[0]} compiles for sm_{min(known)} and later, not sm_{capability}"
        )
    target = max(each for each in known if each <= capability)
    kind, prefix = ("CUBIN", "sm") if target == capability else ("PTX", "compute")
    options = [option.encode() for option in (*_OPTIONS, f"-arch={prefix}_{target}")]
    program = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"fastsde.cu", 0, [], []))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = _read(program, "ProgramLog").decode(errors="replace").strip("\0\n")
            first = next((line for line in log.splitlines() if "error" in line), log)
            raise KernelUnavailableError(f"the cuda kernel did not compile ({first})") from (
                RuntimeError(log)
            )
        return _read(program, kind)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: Any, what: str) -> bytes:
    buffer = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
    _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise KernelUnavailableError(f"NVRTC failed ({result[0].name})")
    return result[-1]
