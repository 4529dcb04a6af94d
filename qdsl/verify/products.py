"""Fuzzing of the generated GEMM: random products of random stored weights."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import NamedTuple

import numpy as np

from qdsl.codegen.targets import Target
from qdsl.dispatch import probes
from qdsl.lang import Definition
from qdsl.model import jobs
from qdsl.model.calls import VECTOR_BYTES, Call, Stacking, Strides
from qdsl.model.grids import COLS, WHOLE, ceil_div, round_up
from qdsl.model.jobs import X_SCALES, Job, Product
from qdsl.model.numbers import DTYPES, F32, TYPES
from qdsl.transforms.prepacking import prepacked
from qdsl.verify.cases import nearest_shape
from qdsl.verify.input_limits import Limits
from qdsl.verify.subjects import Fault, Kernels

EXAMPLES_PER_PRODUCT = 20  # a product costs about as much as so many other cases

_TOKENS = 1, 3, 8, 13, 16, 31, 40, 64, 100, 130, 300
_ROWS = 1, 16, 37, 64, 130, 256, 300
_COLS = 24, 128, 203, 256, 520, 1024, 1100, 2880
_MOST_WEIGHTS = _MOST_SCALAR_TERMS = 1 << 20
_MOST_TERMS = 1 << 25  # which take a simulator about a second


class Case(NamedTuple):
    """One product."""

    job: Job
    call: Call

    def __str__(self) -> str:
        product, call = self.job.product, self.call
        assert product
        x = product.codes or self.job.outputs[0].tensor.planes[0].type
        shape = [call.matrices] * product.grouped + [call.rows, call.cols]
        options = [f"{product.bias} bias"] * bool(product.bias) + ["batch-invariant"] * product.invariant
        return ", ".join(
            [f"{self.job.name}: {call.tokens} rows of {x} by {shape} to {product.out}", *options]
        )


def cases(definition: Definition, subject: Kernels, count: int, seed: int, limits: Limits) -> Iterator[Case]:
    """So many products, less those that the format's least shape makes too large."""
    random, layouts = Random(seed), (definition, prepacked(definition, subject.target))
    for number in range(count):
        case = _drawn(layouts[number % 2], subject.target, random, limits)
        if case and case.job.product and case.job.product.codes and not subject.program(*case).multiplication:
            case = _drawn(layouts[number % 2], None, random, limits)
        if case:
            most = _MOST_TERMS if subject.program(*case).multiplication else _MOST_SCALAR_TERMS
            tokens = min(case.call.tokens, most // (case.call.rows * case.call.cols))
            yield Case(case.job, replace(case.call, tokens=tokens))


def fault(case: Case, subject: Kernels) -> str | None:
    """What is wrong with a product's results, if anything."""
    try:
        program = subject.program(case.job, case.call)
        for probe in probes.of(case.job, case.call, program):
            found = {name: np.copy(value) for name, value in probe.buffers.items()}
            subject.launch(program, case.call, found)
            if difference := probe.difference(found, "out"):
                place, value, wanted = difference
                row, col = divmod(place, case.call.rows)
                return f"row {row}, column {col}: expected {wanted:.9g}, found {value:.9g}"
    except Fault as error:
        return str(error)
    return None


def _drawn(definition: Definition, eight_bit: Target | None, random: Random, limits: Limits) -> Case | None:
    """A random product. With a target, the activations may be its 8-bit codes."""
    types = [type for type in DTYPES if type.name in limits.dtypes]
    type = random.choice([each for each in types if each != F32] * 4 + types)
    codes = random.choice([None, None, eight_bit.fp8, TYPES["i8"]]) if eight_bit else None
    product = Product(
        out=random.choice([type, F32]),
        bias=random.choice([None, type]),
        grouped=random.random() < 0.3,
        invariant=random.random() < 0.2,
        rounds_weights=False,
        codes=codes,
        block=random.choice([WHOLE, 128, 32]) if codes else WHOLE,
    )
    recipe = definition.recipe(type)
    job, matrices = jobs.multiply(recipe, F32 if codes else type, product), 3 if product.grouped else 1
    down, across = limits.multiple or (1, 1)
    rows, cols = nearest_shape(
        job, round_up(random.choice(_ROWS), down), round_up(random.choice(_COLS), across)
    )
    if rows * cols > _MOST_WEIGHTS:
        return None
    tokens, depth = random.choice(_TOKENS), recipe.frame.shape(rows, cols)[COLS]
    strides = {"x": Strides(0, round_up(depth, 8 * VECTOR_BYTES // (codes or type).bits), 1)}
    strides |= {X_SCALES: Strides(0, ceil_div(depth, product.block), 1)} if codes else {}
    stacking = Stacking.BATCH if product.grouped else Stacking.SINGLE
    call = Call(rows, cols, strides, stacking=stacking, matrices=matrices, tokens=tokens)
    return Case(jobs.fitted(job, call), call)
