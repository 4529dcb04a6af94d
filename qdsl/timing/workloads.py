"""A format's calls on realistic tensors, and the bytes that they have to move."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.codegen import Tuning
from qdsl.dispatch import plans
from qdsl.dispatch.shapes import array_view
from qdsl.dispatch.torch_private import pytree
from qdsl.gemm import matmul, prepack
from qdsl.model.graph import Encode, Reduce, walk
from qdsl.model.grids import ROWS, WHOLE
from qdsl.model.numbers import BF16, Mode
from qdsl.model.storage import Array
from qdsl.runtime.compile.tunings import Site, trying
from qdsl.timing.clocks import rotations


class TimedCall(StrEnum):
    """The calls that can be timed."""

    QUANTIZE = auto()
    DEQUANTIZE = auto()
    DUAL = auto()
    MATMUL = auto()


@dataclass(frozen=True)
class Workload:
    """A call, and the inputs that it is timed on in turn."""

    call: Callable[[Any], Any]
    inputs: Sequence[Any]

    def plan(self, tuning: Tuning | None = None) -> Site:
        """Plans the call anew, with a tuning or with the one in the cache. It holds until the next plan."""
        plans.forget_plans()
        with trying(tuning) as seen:
            self.call(self.inputs[0])
        return seen[-1]

    def results(self) -> list[Tensor]:
        """The last input's tensors. Plans run the first, so recycled memory does not hold this answer."""
        return pytree.tree_leaves(self.call(self.inputs[-1]))


def activations(shape: tuple[int, int], dtype: torch.dtype) -> list[Tensor]:
    count = rotations(shape[0] * shape[1] * dtype.itemsize)
    return [torch.randn(shape, dtype=dtype, device="cuda") for _ in range(count)]


def can_encode(fmt: Format) -> bool:
    recipe = fmt.definition.recipe(BF16)
    return recipe.x in walk(field.codes for field in recipe.fields)


def operands(fmt: Format, x: Tensor, given: Collection[str] = ()) -> dict[str, Any]:
    """All that `fmt.quantize(x)` needs besides, and the fields named in `given`."""
    recipe, shape = fmt.definition.recipe(BF16), (x.shape[0], x.shape[1])
    needed = (node for node in recipe.inputs if node.name not in recipe.defaults)
    found: dict[str, Any] = {
        node.name: torch.randn(node.grid.shape(*shape), dtype=x.dtype, device=x.device) for node in needed
    }
    found |= {array.name: _random_array(array, x.device) for array in recipe.arrays}
    found |= {t.name: torch.randn([n or 1024 for n in t.shape], device=x.device) for t in recipe.tables}
    for field in (field for field in recipe.fields if field.must_be_given):
        top = min(field.codes.type.largest, 1 << 16) if field.codes.type.bits <= 16 else 60
        found[field.name] = 1 + torch.rand(field.codes.grid.shape(*shape), device=x.device) * (top - 1)
    return found | {name: fmt.quantize(x, **found).values(name) for name in given}


def _is_stochastic(fmt: Format) -> bool:
    nodes = walk(field.codes for field in fmt.definition.recipe(BF16).fields)
    return any(isinstance(node, Encode) and node.mode is Mode.STOCHASTIC for node in nodes)


def _for_both_halves(fmt: Format, x: Tensor, given: Collection[str]) -> dict[str, Any]:
    rowwise, colwise = operands(fmt, x, given), operands(fmt, x.T, given)
    return {name: (rowwise[name], colwise[name]) for name in rowwise}


def _random_array(array: Array, device: torch.device) -> Tensor:
    return torch.randint(256, (array_view(array).nbytes,), dtype=torch.uint8, device=device)


def workload(
    fmt: Format, verb: TimedCall, xs: Sequence[Tensor], given: Collection[str] = (), backend: Any = None
) -> Workload:
    others = _for_both_halves if verb is TimedCall.DUAL else operands
    calls: list[dict[str, Any]] = [{"x": x, **others(fmt, x, given)} for x in xs]
    if verb is TimedCall.DEQUANTIZE:
        return Workload(
            partial(Quantized.dequantize, backend=backend), [fmt.quantize(**arguments) for arguments in calls]
        )
    if _is_stochastic(fmt):  # in memory, as a drawn seed is, but fixed, so that tunings can be compared
        calls = [{**arguments, "seed": torch.tensor(0, device=xs[0].device)} for arguments in calls]
    method = fmt.quantize_dual if verb is TimedCall.DUAL else fmt.quantize
    return Workload(lambda arguments: method(**arguments, backend=backend), calls)


def products(fmt: Format, x: Tensor, rows: int) -> Workload:
    """Products of `x` by prepacked weights of so many rows, of which there are enough to miss the cache."""
    plain = torch.randn(rows, x.shape[1], dtype=x.dtype, device=x.device)
    w = prepack(fmt.quantize(plain, **operands(fmt, plain)))
    a, count = (
        x.new_empty(len(x), w.shape[-1]).normal_(),
        min(rotations(w.nbytes), rotations(len(x) * rows * 2)),
    )
    return Workload(partial(matmul, a), [w.clone() for _ in range(count)])


def needed_bytes(site: Site) -> int:
    """The bytes that a call must move. Inputs count twice if a scale spans the rows, which no cache holds."""
    job, call = site.job, site.call
    if job.product:
        elements = call.tokens * (call.rows + call.strides["x"].row)
        return sum(map(call.nbytes, job.sources.values())) + elements * job.product.out.bits // 8
    stored = [*job.sources.values(), *(output.tensor for output in job.outputs)]
    shapes = [(node.grid.shape(call.rows, call.cols), node.type) for node in job.inputs.values()]
    inputs = sum(rows * cols * type.bits // 8 for (rows, cols), type in shapes if type)
    reductions = (node for node in job.nodes if isinstance(node, Reduce))
    twice = any(node.grid.block[ROWS ^ node.grid.frame.flipped] == WHOLE for node in reductions)
    return sum(map(call.nbytes, stored)) + inputs * (1 + twice)
