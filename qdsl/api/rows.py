"""What `write` and `rows=` must know of a format, and torch's own gather where no kernel serves."""

from functools import lru_cache

import torch
from torch import Tensor

from qdsl.dispatch.requests import recipe_of
from qdsl.dispatch.tasks import row_index
from qdsl.dispatch.torch_private import constant_result
from qdsl.errors import QdslError
from qdsl.model.calls import ROW_INDEX
from qdsl.transforms import rows as transforms


def taken(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]` as a copy, with zeros for an entry that is out of range."""
    row_index(ROW_INDEX, {ROW_INDEX: index})
    if values.dim() < 2 or index.device != values.device:
        found = f"{list(values.shape)} on {values.device}"
        raise QdslError(f"'rows' is on {index.device}, and needs a matrix there, not {found}")
    if not len(values):
        return values.new_zeros(len(index), *values.shape[1:])
    exists = (index >= 0) & (index < len(values))
    chosen = values.index_select(0, index.clamp(0, len(values) - 1))
    return torch.where(exists.view(-1, *[1] * (values.dim() - 1)), chosen, 0)


def taken_into(out: Tensor | None, values: Tensor, index: Tensor) -> Tensor:
    rows = taken(values, index)
    if out is not None and (out.shape, out.dtype, out.device) != (rows.shape, rows.dtype, rows.device):
        raise QdslError(f"'out' must be {rows.dtype} {list(rows.shape)} on {rows.device}")
    return rows if out is None else out.copy_(rows)


@constant_result
def decodes_rows_apart(text: str) -> bool:
    return _decodes_rows_apart(text)


@lru_cache(maxsize=256)
def _decodes_rows_apart(text: str) -> bool:
    return transforms.decodes_rows_apart(recipe_of(text, "bf16"))
