"""A mismatch in words."""

from collections.abc import Iterator

import numpy as np

from qdsl import emulator
from qdsl.emulator.arrays import Values
from qdsl.model.calls import Stacking
from qdsl.model.graph import Codes, Encode, Input, Node, Reduce, walk
from qdsl.model.grids import Grid
from qdsl.verify.cases import Case, Indexing, Memory, Verb
from qdsl.verify.examples import operands
from qdsl.verify.marshalling import POISON
from qdsl.verify.mismatches import Mismatch, WrongCode, WrongPadding
from qdsl.verify.subjects import Fault

_MOST_SHOWN = 12


def report(mismatch: Mismatch) -> str:
    case, subject, difference = mismatch.case, mismatch.subject, mismatch.difference
    if isinstance(difference, WrongCode):
        lines = list(_wrong_code(case, difference))
    elif isinstance(difference, WrongPadding):
        unwritten = ", which is what it held before" if difference.found == POISON else ""
        role = "" if case.setup.indexing is Indexing.SLOTS else " is padding and"
        lines = [
            f"byte {difference.offset} of '{difference.tensor}'{role} must be "
            f"{difference.expected:#04x}, but is {difference.found:#04x}{unwritten}"
        ]
    else:
        lines = str(difference).splitlines()
    verdict = "fails" if isinstance(difference, Fault) else "differs from the emulator"
    heading = f"{case.definition.name}: {subject} {verdict}"
    return "\n  ".join([heading, _call(case), *_inputs(case), *lines])


def number(value: float) -> str:
    """The fewest digits that give the float32 back, and its bits."""
    single = np.float32(value)
    return f"{_digits(single)} ({int(single.view(np.uint32)):#010x})"


def listed(values: Values) -> str:
    """A few values in full. Of more, those that are not +0, with their places."""
    if values.size <= _MOST_SHOWN:
        return "[" + ", ".join("[" + ", ".join(map(_digits, row)) + "]" for row in values) + "]"
    places = np.argwhere((values != 0) | np.signbit(values))
    shown = [f"[{row}, {col}] = {_digits(values[row, col])}" for row, col in places[:_MOST_SHOWN]]
    more = [f"and {len(places) - _MOST_SHOWN} more that are not 0"] if len(places) > _MOST_SHOWN else []
    return ", ".join(shown + (more or ["and zeros"])) if shown else "zeros"


def _digits(value: np.generic) -> str:
    if isinstance(value, np.integer):
        return hex(value)
    return "-nan" if np.isnan(value) and np.signbit(value) else str(value)


def _call(case: Case) -> str:
    setup, heights = case.setup, [matrix.rows for matrix in case.matrices]
    verb = {Verb.QUANTIZE: "quantize", Verb.DUAL: "quantize_dual", Verb.DEQUANTIZE: "dequantize to"}
    given = (f"{name} as {node.type or 'a number'}" for name, node in case.job.inputs.items() if name != "x")
    details = [
        f"{verb[setup.verb]} {setup.dtype} [{setup.rows}, {setup.cols}]",
        setup.stacking is not Stacking.SINGLE and f"{setup.stacking} with rows {heights}",
        setup.indexing is not Indexing.NONE and f"{setup.indexing} by an {setup.index_type} index",
        setup.memory is not Memory.CONTIGUOUS and setup.memory,
        setup.misaligned[0] and "misaligned inputs",
        setup.misaligned[1] and "misaligned outputs",
        setup.as_if_large and "with the kernels for many rows",
        case.job.needs_seed and f"seed {case.seed}",
        *given,
    ]
    return ", ".join(detail for detail in details if detail)


def _inputs(case: Case) -> Iterator[str]:
    for index, matrix in enumerate(case.matrices):
        where = f" of matrix {index}" if len(case.matrices) > 1 else ""
        yield from (f"{name}{where}: {listed(matrix.grids[name])}" for name in case.grids)
    yield from (f"{name}: {_digits(value.flat[0])}" for name, value in case.shared.items() if not value.ndim)


def _wrong_code(case: Case, wrong: WrongCode) -> Iterator[str]:
    plane, (row, col) = wrong.plane, wrong.cell
    where = f" of matrix {wrong.matrix}" if len(case.matrices) > 1 else ""
    bits = f" (bits {plane.low} to {plane.low + plane.bits - 1})" if plane.bits < plane.type.bits else ""
    more = f", and {wrong.count - 1} more" if wrong.count > 1 else ""
    yield f"field '{plane.field}'{bits}, row {row}, column {col}{where}{more}"
    is_plain = case.setup.indexing is Indexing.NONE  # or else the cell's values lie in another row
    steps = _steps(wrong.node) if is_plain else {}
    whole, *values = _values_at(case, wrong, [wrong.node, *steps]) if is_plain else [wrong.expected]
    others = int(whole) & ~wrong.expected  # the bits in the field's other planes
    rows = [
        (who, f"code {code | others:#x} = {number(float(emulator.decode(plane.type, code | others)))}")
        for who, code in (("expected", wrong.expected), ("found", wrong.found))
    ]
    rows += [(name, number(value)) for name, value in zip(steps.values(), values, strict=True)]
    width = max(len(name) for name, _ in rows)
    yield from (f"  {name:{width}}  {text}" for name, text in rows)


def _steps(codes: Node) -> dict[Node, str]:
    """The values that lead to a field and have one value for each of its cells, with their names."""
    names: dict[Node, str] = {}
    for node in (node for node in walk([codes]) if not node.loops):
        if isinstance(node, Encode) and node.label:
            names.setdefault(node.args[0], f"{node.label} before rounding")
        elif isinstance(node, Input):
            names[node] = node.name
        elif isinstance(node, Reduce):
            names[node] = node.label or f"{node.kind} per {node.grid.block}"
        elif node.label and not isinstance(node, Codes):
            names[node] = node.label
    return {node: name for node, name in names.items() if _covers(node.grid, codes.grid)}


def _covers(outer: Grid, inner: Grid) -> bool:
    return outer.frame == inner.frame and outer.block.coarsest(inner.block) == outer.block


def _values_at(case: Case, wrong: WrongCode, nodes: list[Node]) -> Iterator[float]:
    matrix = case.matrices[wrong.matrix]
    place = [index * side for index, side in zip(wrong.cell, wrong.plane.grid.block, strict=True)]
    grids = emulator.evaluate(nodes, matrix.rows, case.setup.cols, operands(case, matrix.grids))
    for node, grid in zip(nodes, grids, strict=True):
        yield grid[tuple(at // side for at, side in zip(place, node.grid.block, strict=True))]
