"""Fills a setup with values, which makes it a case."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from qdsl import emulator
from qdsl.emulator.arrays import Values
from qdsl.lang import Definition
from qdsl.model.calls import SEED, Stacking
from qdsl.model.graph import Input
from qdsl.model.numbers import DTYPES, F32, Float, Number
from qdsl.model.storage import Array
from qdsl.verify import footprints
from qdsl.verify.cases import MOST_MATRICES, Case, Matrix, Setup, Verb
from qdsl.verify.input_limits import Limits
from qdsl.verify.textures import Texture, rounded, textured, with_specials
from qdsl.verify.ties import aimed

# Aiming runs the emulator a dozen times.
MOST_AIMED, MOST_AIMED_WORK = 1 << 16, 1 << 25


def example(definition: Definition, setup: Setup, texture: Texture, limits: Limits) -> Case:
    """A case with values of a texture. The setup must be fitted to the format."""
    maker = _Maker(texture, limits, np.random.default_rng(texture.seed))
    case = Case(definition, setup, (), {}, int(maker.random.integers(1 << 64, dtype=np.uint64)))
    shared = {name: maker.codes(array.type, array.shape) for name, array in case.job.arrays.items()}
    shared |= {name: maker.number(case, node) for name, node in case.job.inputs.items() if not node.type}
    shared |= {name: maker.table(table) for name, table in case.job.tables.items()}
    case = replace(case, shared=shared)
    fill = maker.stored if setup.verb is Verb.DEQUANTIZE else maker.inputs
    return replace(case, matrices=tuple(Matrix(rows, fill(case, rows)) for rows in maker.heights(setup)))


def operands(case: Case, grids: dict[str, Values]) -> dict[str, Any]:
    """What `emulator.evaluate` reads for one matrix."""
    given = case.job.arrays | case.job.tables
    arrays = {name: emulator.decode(array.type, case.shared[name]) for name, array in given.items()}
    return {SEED: case.seed, **case.shared, **arrays, **grids}


class _Maker:
    """Draws the values of one case."""

    def __init__(self, texture: Texture, limits: Limits, random: Generator) -> None:
        self.texture, self.limits, self.random = texture, limits, random

    def heights(self, setup: Setup) -> list[int]:
        """The rows of each matrix. Groups are often empty or full."""
        count = 1 if setup.stacking is Stacking.SINGLE else int(self.random.integers(1, MOST_MATRICES + 1))
        if setup.stacking in (Stacking.SINGLE, Stacking.BATCH):
            return [setup.rows] * count
        sizes = self.random.integers(-(setup.rows // 4), setup.rows * 5 // 4, count, endpoint=True)
        sizes = sizes.clip(0, setup.rows)
        return list(map(int, sizes if setup.stacking is Stacking.COUNTS else np.diff([0, *np.sort(sizes)])))

    def number(self, case: Case, node: Input) -> Values:
        default = case.recipe.defaults.get(node.name.removesuffix(".T"))
        if default is not None and (case.setup.is_plain or self.random.random() < 0.5):
            return np.array(default, np.float32)
        return self._operand(F32, (1, 1)).reshape(())

    def table(self, table: Array) -> Values:
        return self.codes(table.type, tuple(n or int(self.random.choice([1, 3, 20])) for n in table.shape))

    def inputs(self, case: Case, rows: int) -> dict[str, Values]:
        type, cols = case.setup.type, case.setup.cols
        others = {name: node for name, node in case.job.inputs.items() if name != "x"}
        grids = {n: self._operand(i.type, i.grid.shape(rows, cols)) for n, i in others.items() if i.type}
        x = textured(self.texture, (rows, cols), type, self.random)
        is_small = (
            0 < x.size <= MOST_AIMED and footprints.of_job(case.job, rows, cols).work <= MOST_AIMED_WORK
        )
        if self.texture.aims and is_small:
            x = aimed(case.job, operands(case, grids | {"x": x}), type, self.texture.aims, self.random)
        x = with_specials(x, self.texture.specials, type, self.random)
        return grids | {"x": self.limits.confined(x, type)}

    def stored(self, case: Case, rows: int) -> dict[str, Values]:
        cols = case.setup.cols
        return {f.name: self.codes(f.codes.type, f.codes.grid.shape(rows, cols)) for f in case.recipe.fields}

    def codes(self, type: Number, shape: tuple[int, ...]) -> Values:
        """Random codes. Those of wide types are often moderate, or nearly every product would overflow."""
        if type.bits > 8 and self.random.random() < 0.7:
            flat = self._operand(type if type in DTYPES else F32, (1, int(np.prod(shape))))
            return emulator.encode(type, flat.reshape(shape)).astype(np.uint32)
        return self.random.integers(0, 1 << type.bits, shape, np.uint32)

    def _operand(self, type: Number, shape: tuple[int, int]) -> Values:
        """Values for a weight or a given scale: mostly moderate and positive, so that `x` still matters."""
        if not isinstance(type, Float):
            return self.random.integers(-4, 20, shape).astype(np.float32)
        if self.random.random() < 0.6:
            moderate = Texture(digits=self.texture.digits, negative=0.05)
            values = rounded(type, textured(moderate, shape, type, self.random))
        else:
            values = textured(self.texture, shape, type, self.random)
            values = with_specials(values, self.texture.specials, type, self.random)
        return self.limits.confined(values, type)
