"""Runs a case on a subject and on the emulator, and finds the first place where they differ."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qdsl import emulator
from qdsl.emulator.arrays import Values
from qdsl.emulator.storage import unpack
from qdsl.model.calls import VECTOR_BYTES
from qdsl.model.graph import Node
from qdsl.model.jobs import Output
from qdsl.model.storage import Plane
from qdsl.verify.cases import Case
from qdsl.verify.marshalling import Buffers, at_address, lay_out
from qdsl.verify.subjects import Fault, Subject


@dataclass(frozen=True)
class WrongCode:
    """The first cell of a field whose code differs."""

    plane: Plane
    node: Node  # the field's codes
    matrix: int
    cell: tuple[int, int]
    expected: int
    found: int
    count: int  # of the wrong cells in this matrix's field


@dataclass(frozen=True)
class WrongPadding:
    """The first byte that differs in a tensor's padding, or anywhere in a cache."""

    tensor: str
    offset: int
    expected: int
    found: int


@dataclass(frozen=True)
class Mismatch:
    """A case on which a subject departs from the emulator, and how."""

    case: Case
    subject: str
    difference: WrongCode | WrongPadding | Fault


def compare(case: Case, subject: Subject) -> Mismatch | None:
    call, expected = lay_out(case)
    found = {name: _copy(value) for name, value in expected.items()}
    emulator.run(case.launched, call, expected)
    try:
        subject.run(case, call, found)
    except Fault as fault:
        return Mismatch(case, subject.name, fault)
    difference = next(_differences(case, expected, found, subject.ignores_padding), None)
    return Mismatch(case, subject.name, difference) if difference else None


def _copy(value: object) -> object:
    return at_address(value, value.ctypes.data % VECTOR_BYTES) if isinstance(value, np.ndarray) else value


def _differences(
    case: Case, expected: Buffers, found: Buffers, ignore_padding: bool
) -> Iterator[WrongCode | WrongPadding | Fault]:
    """All that differs, in the spec's order, so a wrong scale comes before the codes that follow it."""
    wrong = [name for name, data in expected.items() if not _same(data, found[name])]
    outputs = {output.tensor.name: output for output in case.launched.outputs}
    caches = {name for name, output in outputs.items() if output.tensor.indexed}
    codes = (
        _wrong_codes(case, outputs[name], expected[name], found[name])
        for name in wrong
        if name in outputs.keys() - caches
    )
    yield from sorted((c for cs in codes for c in cs), key=lambda code: case.launched.nodes.index(code.node))
    for name in wrong:
        if name not in outputs:
            yield Fault(f"'{name}' is only to be read, and was changed")
        elif not ignore_padding:
            offset = int(np.argmax(expected[name] != found[name]))
            yield WrongPadding(name, offset, int(expected[name][offset]), int(found[name][offset]))


def _same(a: object, b: Values) -> bool:
    return not isinstance(a, np.ndarray) or np.array_equal(a, b)


def _wrong_codes(case: Case, output: Output, expected: Values, found: Values) -> Iterator[WrongCode]:
    tensor, cols, start = output.tensor, case.setup.cols, 0
    for number, matrix in enumerate(case.matrices):
        room = case.room(matrix)
        own = slice(start, start := start + tensor.nbytes(room, cols))
        planes = (unpack(tensor, data[own], room, cols) for data in (expected, found))
        for node, (plane, right), (_, got) in zip(output.codes, *planes, strict=True):
            down, across = plane.grid.shape(matrix.rows, cols)
            cells = np.argwhere((right != got)[:down, :across])
            if len(cells):
                cell = int(cells[0, 0]), int(cells[0, 1])
                yield WrongCode(plane, node, number, cell, int(right[cell]), int(got[cell]), len(cells))
