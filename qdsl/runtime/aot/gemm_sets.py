"""The GEMM kernels that are built ahead of time: those of a dense product with no bias."""

from collections.abc import Iterable, Iterator
from math import lcm

from qdsl.codegen.names import identifier
from qdsl.codegen.targets import Target
from qdsl.model import jobs
from qdsl.model.calls import VECTOR_BYTES, Call, Strides
from qdsl.model.grids import COLS, round_up
from qdsl.model.numbers import Float
from qdsl.model.recipe import Recipe
from qdsl.runtime.aot.kernel_sets import NAME_LENGTH, KernelSet
from qdsl.runtime.compile.tunings import tuned_program

# Numbers of tokens: enough to meet every kernel of a series, and one each for a small batch and a large one.
ALL_BATCHES = (1, *range(8, 1024, 8), *range(1024, 16385, 64))
TWO_BATCHES = 16, 4096
_USUAL_ROWS = 4096


def gemm_sets(
    recipe: Recipe, dtype: Float, rows: int | None, cols: int, target: Target, batches: Iterable[int]
) -> Iterator[KernelSet]:
    """A set for each different kernel that these numbers of tokens lead to, with the first that does."""
    job, texts = jobs.multiply(recipe, dtype, jobs.Product(dtype, rounds_weights=False)), set()
    name = f"{identifier(job.name)[:NAME_LENGTH]}_{dtype}_{cols}{f'_{rows}' * bool(rows)}"
    steps = (n for frame, axis, n, _ in job.multiples if axis == frame.row_axis)
    rows = rows or round_up(_USUAL_ROWS, lcm(*steps))
    job.check_shape(rows, cols)
    depth = recipe.frame.shape(rows, cols)[COLS]
    strides = {"x": Strides(0, round_up(depth, 8 * VECTOR_BYTES // dtype.bits), 1)}
    for tokens in batches:
        call = Call(rows, cols, strides, tokens=tokens)
        program = tuned_program(job, call, target)
        if program.source.text not in texts:
            texts.add(program.source.text)
            tile = f"_tile{program.multiplication.tokens}" if program.multiplication else ""
            yield KernelSet(name + tile, recipe, job, program, call)
