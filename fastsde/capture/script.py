"""Spares a recorded call the arithmetic on t and y, which a fused solve would only throw away.

While a call repeats the last solve's, each such operation is put off and answered with a blank.
At the first difference, or if the call keeps anything, the blanks become the real results.
"""

from typing import Any

import torch
from torch import Tensor

from fastsde.capture.spelling import describe, is_pointwise
from fastsde.capture.trace import Trace


def kind_of(tensor: Tensor) -> tuple[Any, ...]:
    return (
        tensor.shape,
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        type(tensor),
        tensor.layout,
    )


def can_script(structure: Any, trace: Trace) -> bool:
    """Whether each entry only computes tensors, and their shapes follow from the structure."""
    several = {value.call.name for value in trace.values if value.call and value.output is not None}
    if trace.escapes or trace.signature.irregular or not several <= {"split", "chunk", "unbind"}:
        return False
    return not _is_sized_by_contents(structure, trace) and all(
        not isinstance(function, str)
        and (describe(function).is_pure and outputs and not rewritten)
        and describe(function).name not in ("requires_grad", "broadcast_tensors", "contiguous")
        and not isinstance(outputs, bool)
        and not {"out", "memory_format"}.intersection(keywords)
        for function, _, keywords, outputs, rewritten, _ in structure.calls
    )


def _is_sized_by_contents(structure: Any, trace: Trace) -> bool:
    """As y[:, mask] is, or y[:, :n] and y.view(-1, n) for a tensor n."""
    varying = [value for value in trace.values if value.depends]
    slots = {value.index for value in (*trace.inputs, *varying)}
    for call in (value.call for value in varying if value.call):
        parts = [] if is_pointwise(call.name) else list(structure.calls[call.entry][1:3])
        for part in parts:
            if isinstance(part, tuple):
                parts += part
            elif hasattr(part, "number") and part.number not in slots:
                shape, dtype = structure.tensors[part.number][:2]
                is_count = not shape or call.name in ("repeat_interleave", "tensor_split")
                if dtype in (torch.bool, torch.uint8) or (is_count and not dtype.is_floating_point):
                    return True
    return False


class Script:
    def __init__(self, structure: Any, lines: list[tuple[str, int]], trace: Trace) -> None:
        self.structure, self.lines, self._device = structure, lines, trace.inputs[1].device.type
        # By slot. They take no memory.
        self._blanks = {
            value.index: torch.zeros((), dtype=value.dtype, device=value.device).expand(value.shape)
            for value in trace.values
            if value.depends
        }
        self.start()

    def start(self) -> None:
        self._checked = 0
        self._put_off: list[tuple[Any, ...]] = []

    def agrees(self, tensors: list[Tensor]) -> bool:
        """Whether the tensors that are new since it was last asked are like the last solve's."""
        kinds, start, self._checked = self.structure.tensors, self._checked, len(tensors)
        for slot in range(start, len(tensors)):
            tensor = tensors[slot]
            if (
                tensor is not self._blanks.get(slot)
                and (kind_of(tensor),) != kinds[slot : slot + 1]
            ):
                return False
        return self._device == "meta" or not torch.is_autocast_enabled(self._device)

    def answer(self, call: tuple[Any, ...], args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """The result of an entry that is as it was in the last solve."""
        function, outputs = call[0], call[3]
        is_one = type(outputs) is not tuple
        first = (outputs if is_one else outputs[0]).number
        if first < len(tensors):
            return tensors[first]  # Handed back as it came, like x.to(x.dtype).
        if first not in self._blanks:
            return function(*args, **(kwargs or {}))
        blanks = [self._blanks[first]] if is_one else [self._blanks[x.number] for x in outputs]
        # f may change a list after the call.
        args = (
            tuple(list(x) if type(x) is list else x for x in args)
            if list in map(type, args)
            else args
        )
        self._put_off.append((function, args, kwargs or {}, call[5], blanks))
        return blanks[0] if is_one else tuple(blanks)

    def catch_up(self) -> None:
        """It is spent after this, since the blanks are now f's own."""
        for function, args, kwargs, grad_enabled, blanks in self._put_off:
            with torch.set_grad_enabled(grad_enabled):
                result = function(*args, **kwargs)
                results = [result] if isinstance(result, Tensor) else result
                for blank, real in zip(blanks, results, strict=True):
                    try:
                        torch.utils.swap_tensors(blank, real.view_as(real))
                    except RuntimeError:  # Code in C holds it.
                        blank.data = real.detach()
