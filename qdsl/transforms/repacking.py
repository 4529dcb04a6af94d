"""Repacking: what each field of one format must hold for it to decode as another does.

The two decode graphs are walked side by side, so names play no part. They must be the same arithmetic, but
for sums of small integers: those are exact, so constants may move between their terms.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from itertools import dropwhile
from typing import NamedTuple, NoReturn, cast

from qdsl.errors import QdslError
from qdsl.model import graph, jobs
from qdsl.model.folding import fold_constants
from qdsl.model.graph import Apply, Codes, Constant, Decode, Encode, Lookup, Node, Op, Reduce, Reduction
from qdsl.model.grids import TENSOR, Frame, Grid, Range, Split, Step
from qdsl.model.jobs import Job, Output
from qdsl.model.numbers import F32, Integer
from qdsl.model.recipe import Recipe
from qdsl.model.storage import plain
from qdsl.transforms.integer_sums import EXACT_BITS, Sum, as_sum, block_size, is_field, unbroadcast


class Repacking(NamedTuple):
    """The jobs of a repack. Both take the shape of the decoded values as that of `x`."""

    names: tuple[str, str]
    job: Job
    frames: tuple[Frame, Frame]  # the two formats' padded matrices, which must be of one shape
    arrays: dict[str, str]  # the source's name for each of the target's given arrays
    # What only the data can tell. Each output of the proof is all zero, or else its check gives the reason.
    proof: Job
    runtime_checks: tuple[str, ...]


@lru_cache(maxsize=256)
def repacking(source: Recipe, target: Recipe) -> Repacking:
    frames = _unsplit(source.decode.grid.frame), _unsplit(target.decode.grid.frame)
    source, target = (
        reframed(source, lambda frame: Frame(frames[1].steps + _from_ranges(frame))),
        reframed(target, _unsplit),
    )
    pairing = _Pairing(source.name, target.name)
    pairing.match(_reading(source, ".from"), _reading(target, ""))
    for name in (*(f.name for f in target.fields), *(array.name for array in target.arrays)):
        if name not in pairing.codes and name not in pairing.arrays:
            pairing.refuse(f"nothing in {source.name} tells what '{name}' holds")
    outputs = (Output(t, tuple(pairing.codes[plane.field] for plane in t.planes)) for t in target.tensors)
    job = Job(f"repack_{source.name}_to_{target.name}", tuple(outputs))
    proof = Job(
        f"prove_{job.name}", tuple(_largest(i, error) for i, error in enumerate(pairing.runtime_checks))
    )
    return Repacking(
        (source.name, target.name), job, frames, pairing.arrays, proof, tuple(pairing.runtime_checks.values())
    )


def reframed(recipe: Recipe, move: Callable[[Frame], Frame]) -> Recipe:
    """The recipe with every frame moved. It serves to read stored tensors, and no longer to quantize."""

    def moved(grid: Grid) -> Grid:
        return Grid(move(grid.frame), grid.block)

    roots = [recipe.decode, *(field.codes for field in recipe.fields)]
    decode, *codes = graph.rebuild(roots, lambda _, node: replace(node, grid=moved(node.grid)))
    fields = (replace(f, codes=cast(Encode, c)) for f, c in zip(recipe.fields, codes, strict=True))
    tensors = (
        replace(tensor, planes=tuple(replace(plane, grid=moved(plane.grid)) for plane in tensor.planes))
        for tensor in recipe.tensors
    )
    return replace(
        recipe, fields=tuple(fields), tensors=tuple(tensors), decode=decode, frame=move(recipe.frame)
    )


def refusal(source: str, target: str, reason: str) -> QdslError:
    return QdslError(f"cannot repack {source} as {target} and keep its values: {reason}")


@dataclass
class _Pairing:
    source: str
    target: str
    codes: dict[str, Node] = field(default_factory=dict)
    arrays: dict[str, str] = field(default_factory=dict)
    runtime_checks: dict[Node, str] = field(default_factory=dict)  # a value that must be zero, and why
    _held: dict[str, object] = field(default_factory=dict)
    _matched: set[tuple[Node, Node]] = field(default_factory=set)

    def refuse(self, reason: str) -> NoReturn:
        raise refusal(self.source, self.target, reason)

    def match(self, have: Node, want: Node) -> None:
        have, want = unbroadcast(have), unbroadcast(want)
        if (have, want) in self._matched:
            return
        self._matched.add((have, want))
        ours, theirs = as_sum(have), as_sum(want)
        if ours and theirs and {len(ours.terms), len(theirs.terms)} <= {1, 2}:
            self._match_sums(ours, theirs)
        elif is_field(have) and is_field(want):
            if have.type != want.type:
                self.refuse(f"{_describe(have)} is {have.type} in the first, and {want.type} in the second")
            self._store(want, Sum.of(have))
        elif _signature(have) != _signature(want):
            self.refuse(f"where the first decodes with {_describe(have)}, the second has {_describe(want)}")
        else:
            if isinstance(have, Lookup) and isinstance(want, Lookup) and want.array.values is None:
                self._hold(want.array.name, have.array.name)
                self.arrays[want.array.name] = have.array.name
            for pair in zip(_arguments(have), _arguments(want), strict=True):
                self.match(*pair)

    def _match_sums(self, have: Sum, want: Sum) -> None:
        """Pairs two sums' fields. The finest keep their order, and the zero point takes up what is left."""
        (sign, ours), (their_sign, theirs) = have.terms[0], want.terms[0]
        low, high = Sum.of(ours).range
        their_low, their_high = Sum.of(theirs).range
        if sign != their_sign or high - low != their_high - their_low:
            self.refuse(
                f"{_describe(ours)} ({ours.type}) and {_describe(theirs)} ({theirs.type}) differ in range"
            )
        self._store(theirs, Sum.of(ours, their_low - low))
        rest = Sum(have.terms[1:], have.constant - want.constant - sign * (their_low - low))
        if want.terms[1:]:
            ((zero_sign, zero),) = want.terms[1:]
            self._store(zero, rest.times(zero_sign))
        elif rest.terms:
            ((zero_sign, zero),) = rest.terms
            value = -zero_sign * rest.constant
            reason = f"the second has no field for {_describe(zero)}, which is not {value} throughout"
            self.runtime_checks[rest.on(zero.grid)] = reason
        elif rest.constant:
            self.refuse(
                f"{_describe(ours)} and {_describe(theirs)} stand for integers {abs(rest.constant)} apart"
            )

    def _store(self, want: Decode, value: Sum) -> None:
        name, grid, type = want.args[0].label, want.grid, want.type
        if self._hold(name, (value.constant, [(sign, have.args[0]) for sign, have in value.terms])):
            return
        for sign, have in value.terms:
            if have.grid.block.coarsest(grid.block) != have.grid.block:
                self.refuse(f"{_describe(have)} is per {have.grid.block}, and in the second per {grid.block}")
            if (sign, value.constant, have.type) == (1, 0, type) and have.grid == grid:
                self.codes[name] = have.args[0]
                return
        wanted = value.on(grid)
        codes = self.codes[name] = Encode(grid, (wanted,), type, label=name)
        if isinstance(type, Integer) and type.bits <= EXACT_BITS:
            low, high = value.range
            reason = f"'{name}' would have to hold a value that {type} does not have"
            if high < type.lowest or low > type.largest:
                self.refuse(reason)
            if low < type.lowest or high > type.largest:
                self.runtime_checks[graph.apply(Op.SUBTRACT, Decode(grid, (codes,), type), wanted)] = reason

    def _hold(self, name: str, what: object) -> bool:
        """Notes what a field or array of the target holds, and says whether that was known."""
        known = name in self._held
        if self._held.setdefault(name, what) != what:
            self.refuse(f"'{name}' would have to hold two different things")
        return known


def _unsplit(frame: Frame) -> Frame:
    return Frame(tuple(step for step in frame.steps if not isinstance(step, Split)))


def _from_ranges(frame: Frame) -> tuple[Step, ...]:
    """A frame's steps from its first range on."""
    return tuple(dropwhile(lambda step: not isinstance(step, Range), frame.steps))


def _reading(recipe: Recipe, suffix: str) -> Node:
    stored: dict[Node, Node] = {f.codes: jobs.stored_codes(recipe, f, suffix) for f in recipe.fields}
    return graph.rebuild([recipe.decode], lambda old, new: stored.get(old) or fold_constants(new))[0]


def _arguments(node: Node) -> tuple[Node, ...]:
    commutes = isinstance(node, Apply) and node.op in (Op.ADD, Op.MULTIPLY)
    return tuple(sorted(node.args, key=block_size)) if commutes else node.args


def _signature(node: Node) -> object:
    """All that decides a node's values, given its arguments'."""
    match node:
        case Constant():
            return node.value.hex()
        case Apply():
            return node.op
        case Lookup():
            return replace(node.array, name="")
    own = [getattr(node, f.name) for f in fields(node) if f.compare and f.name not in ("args", "label")]
    return type(node), own, [arg.grid for arg in node.args]


def _describe(node: Node) -> str:
    match node:
        case Decode(args=(Codes(label=name),)):
            return f"'{name}'"
        case Constant():
            return f"{node.value:g}"
        case Apply():
            return f"'{node.op}'"
        case Lookup():
            return f"the array '{node.array.name}'"
    return f"a {type(node).__name__.lower()}"


def _largest(index: int, error: Node) -> Output:
    grid = error.grid.per(TENSOR)
    largest = error if error.grid == grid else Reduce(grid, (error,), Reduction.AMAX)
    return Output(plain(f"error.{index}", F32, grid), (Encode(grid, (largest,), F32),))
