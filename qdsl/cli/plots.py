"""The picture of `qdsl explain --plot`: a format's values, the order of its codes, and its bytes."""

from collections.abc import Iterator, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from qdsl import emulator
from qdsl.emulator.storage import pack
from qdsl.errors import QdslError
from qdsl.model.grids import TENSOR, Frame, Grid
from qdsl.model.layouts import LINEAR, Layout
from qdsl.model.numbers import I32, Number
from qdsl.model.recipe import Field, Recipe
from qdsl.model.storage import Plane, Stored, extent, plain
from qdsl.runtime.outputs import write_output

Shape = tuple[int, int]

# Beyond these a picture shows nothing more.
_MOST_FORMATS, _MOST_FIELDS, _MOST_LAYOUTS, _MOST_NUMBERED = 8, 8, 3, 512


def save_plot(formats: Sequence[tuple[Recipe, Shape]], path: Path) -> None:
    """Draws each format for its shape of `x`. The figure is made without pyplot, and so needs no display."""
    from qdsl.checkpoints.extras import require  # which imports torch, as other commands need not

    if len(formats) > _MOST_FORMATS:
        raise QdslError(f"one plot holds {_MOST_FORMATS} formats at most; name one, as in FILE:NAME")
    figure = require("matplotlib.figure", "plotting").Figure(
        figsize=(12, 9 * len(formats)), layout="constrained"
    )
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise QdslError(f"cannot plot to {path}: its name must end in .png, .svg, .pdf or the like")
    for part, (recipe, shape) in zip(
        figure.subfigures(len(formats), squeeze=False).flat, formats, strict=True
    ):
        part.suptitle(recipe.name, fontsize="x-large")
        values, orders, sizes = part.subfigures(3, height_ratios=(3, 4, 2))
        fields, planes = recipe.fields[-_MOST_FIELDS:], _distinct_layouts(recipe)
        for axes, field in zip(values.subplots(len(fields), squeeze=False).flat, fields, strict=True):
            _draw_values(axes, field)
        for axes, plane in zip(orders.subplots(1, len(planes), squeeze=False).flat, planes, strict=True):
            _draw_order(axes, plane)
        _draw_bytes(sizes.subplots(), recipe, shape)
    figure.savefig(image := BytesIO(), format=path.suffix[1:].lower(), dpi=100)
    write_output(path, image.getvalue())


def finite_values(type: Number) -> Any:
    """A type's values in order. Of a 32-bit type, one for every 65,536 codes."""
    codes = np.arange(min(1 << type.bits, 1 << 16)) << max(type.bits - 16, 0)
    values = emulator.decode(type, codes)
    return np.unique(values[np.isfinite(values)]).astype(np.float64)


def places(layout: Layout) -> Any:
    """For each cell of a tile, its place in memory. A small tile is shown with its neighbours."""
    rows, cols = (side * max(least // side, 1) for side, least in zip(layout.tile, (2, 16), strict=True))
    cells = np.arange(rows * cols, dtype=np.uint32).reshape(rows, cols)
    in_memory = pack(plain("cells", I32, Grid(Frame()), layout), [cells], rows, cols).view(np.uint32)
    return np.argsort(in_memory).reshape(rows, cols)


def _draw_values(axes: Any, field: Field) -> None:
    values = finite_values(field.codes.type)
    magnitudes = np.abs(values[values != 0])
    if magnitudes.max() > 1000 * magnitudes.min():
        axes.set_xscale("symlog", linthresh=magnitudes.min())
        ends = (
            end * factor
            for end in values[[0, -1]]
            for factor in (1, (magnitudes.min() / magnitudes.max()) ** 0.5)
        )
        ticks = sorted({0.0, *ends}) if values[0] <= 0 else values[[0, len(values) // 2, -1]]
        axes.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
        axes.minorticks_off()
    shown = values[:: len(values) // 2048 + 1]
    axes.plot(shown, np.zeros_like(shown), "|", markersize=14)
    axes.set_ylabel(
        f"{field.name}: {field.codes.type}\nper {field.codes.grid.block}", rotation=0, ha="right", va="center"
    )
    axes.set_yticks([])
    axes.spines[["left", "right", "top"]].set_visible(False)


def _distinct_layouts(recipe: Recipe) -> list[Plane]:
    """The finest plane in each layout. `linear`, and what holds one value, are left out beside others."""
    planes = [plane for tensor in recipe.tensors for plane in tensor.planes]
    planes.sort(key=lambda plane: plane.grid.block.rows * plane.grid.block.cols)
    first = [plane for n, plane in enumerate(planes) if plane.layout not in (p.layout for p in planes[:n])]
    telling = [plane for plane in first if plane.layout != LINEAR and plane.grid.block != TENSOR]
    return (telling or first[:1])[:_MOST_LAYOUTS]


def _draw_order(axes: Any, plane: Plane) -> None:
    order = places(plane.layout)
    axes.imshow(order, cmap="turbo", aspect="auto", interpolation="nearest", alpha=0.6)
    if order.size <= _MOST_NUMBERED and max(order.shape) <= 32:
        for (row, col), place in np.ndenumerate(order):
            axes.text(col, row, place, ha="center", va="center", fontsize=7)
    else:
        axes.figure.colorbar(axes.images[0], ax=axes)
    axes.locator_params(integer=True)
    axes.set(title=f"Place in memory of {plane.field}, in {plane.layout}", xlabel="column", ylabel="row")


def _draw_bytes(axes: Any, recipe: Recipe, shape: Shape) -> None:
    """A bar for one block of each record and of those inside it. Without any, one bar of the tensors."""
    records = [record for tensor in recipe.tensors for record in tensor.records][:_MOST_FIELDS]
    bars = [(f"per {record.record}", list(_members(record, shape))) for record in records]
    bars = bars or [(str(list(shape)), [(tensor.name, tensor.nbytes(*shape)) for tensor in recipe.tensors])]
    for row, (_, parts) in enumerate(bars):
        start, total = 0.0, sum(size for _, size in parts) or 1
        for number, (name, size) in enumerate(parts):
            share = size / total
            axes.barh(row, share, left=start, color=f"C{number}", alpha=0.5, edgecolor="white")
            middle = np.clip(start + share / 2, 0.008, 0.992)
            style = {"ha": "center", "va": "center", "fontsize": 8, "rotation": 90 * (share < 0.1)}
            axes.text(middle, row, f"{name}: {size:,}", **style)
            start += share
    axes.set_yticks(
        range(len(bars)), [f"{label}\n{sum(n for _, n in parts):,} bytes" for label, parts in bars]
    )
    axes.set(title="Bytes of a record" if records else "Bytes of the tensors", xticks=[], xlim=(0, 1))
    axes.invert_yaxis()


def _members(record: Stored, shape: Shape) -> Iterator[tuple[str, int]]:
    for member, size in zip(record.members, record.member_bytes(*shape), strict=True):
        if member.record:
            down, across = extent(member.grid, record.record, *shape)
            yield f"{down * across} inner records", size
        else:
            yield member.planes[0].label, size
