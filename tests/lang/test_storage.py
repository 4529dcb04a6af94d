"""Layouts, planes and records."""

import itertools
import random

import numpy as np

from qdsl.lang import SpecError, load, parse
from qdsl.model.layouts import Axis
from qdsl.model.numbers import BF16, I32
from tests.support.examples import EXAMPLES


def test_a_layout_carries_sizes_directions_and_its_view():
    text = (
        "layout l = (R r:4) (C b:4) -> C (R -r b) as transposed i32  format f { d: u8 in l = x decode = d }"
    )
    layout = parse(text).recipe(BF16).tensors[0].planes[0].layout
    big_r, r, big_c, b = Axis("R"), Axis("r", 4, backwards=True), Axis("C"), Axis("b", 4)
    assert layout.splits == ((big_r, r), (big_c, b))
    assert layout.dimensions == ((big_c,), (big_r, r, b))
    assert (layout.word, layout.transposed) == (I32, True)


def test_a_record_replaces_its_fields_and_planes():
    (tensor,) = load(f"{EXAMPLES}/extended/gguf.qdsl:gguf_q5_0").recipe(BF16).tensors
    planes = [(plane.field, plane.low, plane.bits, plane.layout.name) for plane in tensor.planes]
    assert planes == [("scale", 0, 16, "linear"), ("data", 4, 1, "linear"), ("data", 0, 4, "gguf_nibbles")]
    assert (tensor.name, tensor.nbytes(1, 32)) == ("blocks", 22)


def test_a_plane_may_reach_past_the_width():
    text = "format f { d: e3m2 = x  plane wide = d[0:8]  decode = d }"
    (tensor,) = parse(text).recipe(BF16).tensors
    assert (tensor.name, tensor.planes[0].bits) == ("wide", 8)


def in_memory(cells, splits, order):
    """A grid's cells in the layout's order, with -1 for padding."""
    tile = [np.prod([size or 1 for _, size in split]) for split in splits]
    cells = np.pad(cells, [(0, -n % t) for n, t in zip(cells.shape, tile, strict=True)], constant_values=-1)
    sizes = [
        size or n // t for split, n, t in zip(splits, cells.shape, tile, strict=True) for _, size in split
    ]
    names = [name for split in splits for name, _ in split]
    return cells.reshape(sizes).transpose([names.index(name) for name in order]).ravel().tolist()


def stays_together(splits, order, height, width):
    """Whether laying out each block alone gives a run of the whole field's layout."""
    cells = np.arange(16 * height * width).reshape(4 * height, 4 * width)
    whole = in_memory(cells, splits, order)
    for i, j in itertools.product(range(4), repeat=2):
        alone = in_memory(cells[i * height :, j * width :][:height, :width], splits, order)
        start = whole.index(alone[0])
        if -1 in alone or whole[start : start + len(alone)] != alone:
            return False
    return True


def test_a_record_is_accepted_exactly_when_the_layout_keeps_its_blocks_together():
    rng, outcomes = random.Random(1), []
    for _ in range(400):
        splits = [[(big, None), (big.lower(), rng.choice([1, 2]))][:: rng.choice([1, 1, -1])] for big in "RC"]
        order = rng.choice([rng.sample("RrCc", 4), ["R", "C", *rng.sample("rc", 2)]])
        height, width = rng.choice([1, 2, 4]), rng.choice([1, 2, 4])
        left = " ".join(f"({' '.join(f'{n}:{s}' if s else n for n, s in split)})" for split in splits)
        text = f"""layout l = {left} -> {" ".join(order)}
            format f {{ d: u8 in l = x  decode = d  record r per {height}x{width} = d }}"""
        try:
            accepted = bool(parse(text))
        except SpecError:
            accepted = False
        together = stays_together(splits, order, height, width)
        # With a sized axis slowest, a tile is spread over the grid; any order of that kind is refused.
        spread = any((split[0][1] or 1) > 1 for split in splits)
        assert accepted == (together and not spread), text
        outcomes.append(accepted)
    assert 50 < sum(outcomes) < 350
