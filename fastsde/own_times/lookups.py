"""Stored series, such as a spline's terms, read at each row's own knot."""

import torch
from torch import Tensor

from fastsde.program.graph import Value
from fastsde.program.prologue import as_one_call
from fastsde.program.symbols import Lookup


class OwnLookup(Lookup):
    """Its index is (steps, batch), and its basis (steps, batch, terms). The kernel gets the sum."""

    per_row = True

    def _make_node(self) -> Value:
        return self.tracer.table(combined(self.index, self.basis, *self.data), True, True).value


@as_one_call
def combined(index: Tensor, basis: Tensor, *data: Tensor) -> Tensor:
    """The sum over j of basis[step, row, j] * data[j][index[step, row], row]."""
    first, (knots, batch, width) = data[0], data[0].shape
    rows = torch.arange(batch, device=index.device)
    if _lie_together(data) and not (torch.is_grad_enabled() and any(x.requires_grad for x in data)):
        # One pass, where a gather of each term and their sum would take a dozen.
        start = min(int(term.storage_offset()) for term in data)
        shifts = [(term.storage_offset() - start) // width for term in data]
        by_knot, by_row = (stride // width for stride in first.stride()[:2])
        length = max(shifts) + (knots - 1) * by_knot + (batch - 1) * by_row + 1
        whole = first.detach().as_strided((length, width), (width, 1), start)
        places = index * by_knot + rows * by_row
        bags = torch.stack([places + shift for shift in shifts], -1).flatten(0, 1)
        weights = basis.reshape(bags.shape)
        found = torch.nn.functional.embedding_bag(
            bags, whole, mode="sum", per_sample_weights=weights
        )
        return found.view(*index.shape, width)
    total, places = None, (index * batch + rows).flatten()
    for term, factor in zip(data, basis.split(1, -1), strict=True):
        own = picked(term.flatten(0, 1), places).view(*index.shape, width)
        total = own * factor if total is None else total.addcmul(own, factor)
    assert total is not None
    return total


def picked(rows: Tensor, places: Tensor) -> Tensor:
    """rows[places], in the way whose backward pass is quickest and adds in a fixed order."""
    if not rows.is_cpu:
        return rows[places]
    if (width := rows.shape[1]) > 4:
        return rows.index_select(0, places)
    if width == 1:
        return rows.flatten().index_select(0, places)[:, None]
    numbers = torch.stack([places * width + column for column in range(width)], 1)
    return rows.flatten().index_select(0, numbers.flatten()).view(-1, width)


def _lie_together(data: tuple[Tensor, ...]) -> bool:
    """Whether they are all made of whole rows of one matrix in memory."""
    first, width = data[0], data[0].shape[2]
    if (
        not first.numel()
        or first.stride(2) != 1
        or first.stride(0) % width
        or first.stride(1) % width
    ):
        return False
    return all(
        term.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        and (term.shape, term.stride()) == (first.shape, first.stride())
        and (term.storage_offset() - first.storage_offset()) % width == 0
        for term in data
    )
