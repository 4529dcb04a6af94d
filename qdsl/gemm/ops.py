"""`matmul`, and the registered op that stands for it under torch.compile, export and autograd.

The op chooses its path when it runs, so one compiled graph serves every number of rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qdsl.api.formats import restore
from qdsl.api.ops import is_traced
from qdsl.api.quantized import Quantized
from qdsl.dispatch.eager import NoMemory
from qdsl.errors import QdslError
from qdsl.gemm.choices import Choice, Operand
from qdsl.gemm.plans import plan_for
from qdsl.gemm.problems import check_kinds, problem_of
from qdsl.model.calls import COUNTS, OFFSETS

# An operand as a schema carries it. A plain one has no format, and is the only one of its tensors.
_OPERAND = (
    "Tensor[] {0}",
    "str {0}_names",
    "str {0}_format",
    "SymInt[] {0}_shape",
    "ScalarType {0}_dtype",
    "bool {0}_batched",
    "bool {0}_grouped_columns",
)
_OTHERS = "Tensor? bias", "Tensor? offsets", "ScalarType? out_dtype", "str? backend"
_W, _BIAS = len(_OPERAND), 2 * len(_OPERAND)  # where they begin among the arguments


def matmul(
    a: Operand,
    w: Operand,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    *,
    offsets: Tensor | None = None,
) -> Tensor:
    """`a @ w.T + bias`, as in F.linear, where each operand is plain or quantized.

    `offsets` ends each group: of the rows of `a` if `w` is a stack of experts, and otherwise of the columns
    of both, which gives a stack of products.
    """
    if not is_traced() and not (torch.is_grad_enabled() and _wants_gradient(a, w, bias)):
        try:
            return plan_for(a, w, bias, offsets, out_dtype, backend).run(a, w, bias, offsets)
        except NoMemory:
            pass
    check_kinds(a, w, bias, offsets)
    result: Tensor = torch.ops.qdsl.matmul(*_flatten(a), *_flatten(w), bias, offsets, out_dtype, backend)
    return result


def explain_matmul(
    a: Operand,
    w: Operand,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    *,
    offsets: Tensor | None = None,
) -> Choice:
    """The path that `matmul` takes for these arguments, why, and the bound on its error."""
    try:
        return plan_for(a, w, bias, offsets, out_dtype, backend).choice
    except NoMemory:
        raise QdslError("the path depends on the device, so the operands must be real tensors") from None


def sum_rows(values: Tensor, offsets: Tensor | None) -> Tensor:
    """The sum of a matrix's rows, or of each group of them, in float32."""
    if offsets is None:
        return values.sum(0, dtype=torch.float32)
    ones = values.new_ones(1, values.shape[0])
    return matmul(ones, values.T, out_dtype=torch.float32, offsets=offsets)[:, 0]


def as_matrix(values: Tensor) -> Tensor:
    """With the leading dimensions folded into rows."""
    return values[None].flatten(0, -2)


def _wants_gradient(*values: object) -> bool:
    for value in values:  # noqa: SIM110 (a generator would cost a warm call a microsecond)
        if getattr(value, "requires_grad", False):
            return True
    return False


def _flatten(operand: Operand) -> tuple[Any, ...]:
    if isinstance(operand, Tensor):
        return [operand], "", "", list(operand.shape), operand.dtype, False, False
    tensors = operand._operands()
    stacking = operand.batched, operand.grouped_columns
    names, text = " ".join(list(tensors)), operand.format._text
    return [t.detach() for t in tensors.values()], names, text, list(operand.shape), operand.dtype, *stacking


def _unflatten(arguments: Sequence[Any]) -> Any:
    leaves, names, text, shape, dtype, batched, grouped_columns = arguments
    if not text:
        return leaves[0]
    tensors = dict(zip(names.split(), leaves, strict=True))
    grouping = tensors.pop(COUNTS, None), tensors.pop(OFFSETS, None)
    return Quantized(restore(text), torch.Size(shape), dtype, tensors, batched, *grouping, grouped_columns)


def _operands(arguments: Sequence[Any]) -> tuple[Any, ...]:
    return _unflatten(arguments[:_W]), _unflatten(arguments[_W:_BIAS]), *arguments[_BIAS:]


def _run(*arguments: Any) -> Tensor:
    operands = _operands(arguments)
    return plan_for(*operands).run(*operands[:4])


def _fake(*arguments: Any) -> Tensor:
    problem = problem_of(*_operands(arguments))
    return torch.empty(problem.shape, dtype=problem.out_dtype, device=problem.device)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    a, w, offsets = inputs[0], inputs[_W], inputs[_BIAS + 1]
    # Each operand's gradient needs only the other, so frozen weights keep no activations alive.
    kept_a = a if w[0].requires_grad else [None] * len(a)
    ctx.save_for_backward(*kept_a, *w, offsets)
    ctx.count, ctx.a, ctx.w, ctx.backend = len(a), inputs[1:_W], inputs[_W + 1 : _BIAS], inputs[-1]
    ctx.dtype = problem_of(*_operands(inputs)).dtype


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """The gradients of the plain operands and the bias, with the quantized ones as constants."""
    *tensors, offsets = ctx.saved_tensors
    a, w = tensors[: ctx.count], tensors[ctx.count :]
    if gradient.dim() == 3 and offsets is not None:
        raise QdslError("a product over groups of columns has no gradient")

    def values(*arguments: Any) -> Tensor:
        operand = _unflatten(arguments)
        return operand if isinstance(operand, Tensor) else operand.dequantize(ctx.dtype, backend=ctx.backend)

    found: list[Any] = [None] * len(ctx.needs_input_grad)
    found[0], found[_W] = [None] * len(a), [None] * len(w)
    if ctx.needs_input_grad[0][0]:
        found[0][0] = matmul(gradient.to(ctx.dtype), values(w, *ctx.w).mT, offsets=offsets)
    if ctx.needs_input_grad[_W][0]:
        inputs = as_matrix(values(a, *ctx.a))
        found[_W][0] = matmul(as_matrix(gradient).to(ctx.dtype).T, inputs.T, offsets=offsets)
    if ctx.needs_input_grad[_BIAS]:
        found[_BIAS] = sum_rows(as_matrix(gradient), offsets)
    return tuple(found)


_library = torch.library.Library("qdsl", "FRAGMENT")
_schema = ", ".join([*(part.format(name) for name in "aw" for part in _OPERAND), *_OTHERS])
_library.define(f"matmul({_schema}) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
_library.impl("matmul", _run, "CompositeExplicitAutograd")
torch.library.register_fake("qdsl::matmul", _fake, lib=_library)
torch.library.register_autograd("qdsl::matmul", _backward, setup_context=_save, lib=_library)
