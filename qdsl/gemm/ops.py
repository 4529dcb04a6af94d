"""`matmul`, and the registered op that stands for it under torch.compile, export and autograd.

The op chooses its path when it runs, so one compiled graph serves every number of rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qdsl.api.formats import restore
from qdsl.api.quantized import Outline
from qdsl.errors import QdslError
from qdsl.gemm import select
from qdsl.gemm.choices import Choice
from qdsl.gemm.problem import Operand, check_kinds, problem_of, solve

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
_OTHERS = (
    "Tensor? bias",
    "Tensor? offsets",
    "ScalarType? out_dtype",
    "str? backend",
    "bool batch_invariant=False",
)
_W, _BIAS = len(_OPERAND), 2 * len(_OPERAND)  # where they begin among the arguments


def matmul(
    a: Operand,
    w: Operand,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    *,
    offsets: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """`a @ w.T + bias`, as in F.linear, where each operand is plain or quantized.

    `offsets` ends each group: of the rows of `a` if `w` is a stack of experts, and otherwise of the columns
    of both, which gives a stack of products. With `batch_invariant`, the bits of a row of the result depend
    neither on the other rows nor on their number.
    """
    result: Tensor | None = None
    if not is_dynamo_compiling() and not (torch.is_grad_enabled() and _wants_gradient(a, w, bias)):
        result = solve(select.plan, a, w, bias, offsets, out_dtype, backend, batch_invariant)
    if result is None:
        check_kinds(a, w, bias, offsets)
        result = torch.ops.qdsl.matmul(
            *_flatten(a), *_flatten(w), bias, offsets, out_dtype, backend, batch_invariant
        )
    return result


def explain_matmul(
    a: Operand,
    w: Operand,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    *,
    offsets: Tensor | None = None,
    batch_invariant: bool = False,
) -> Choice:
    """The path that `matmul` takes for these arguments, why, and the bound on its error."""
    choice: Choice | None = solve(select.explain, a, w, bias, offsets, out_dtype, backend, batch_invariant)
    if choice is None:
        problem_of(a, w, bias, offsets, out_dtype, backend)
        raise QdslError("the path depends on the device, so the operands must be real tensors")
    return choice


def sum_rows(values: Tensor, offsets: Tensor | None) -> Tensor:
    """The sum of a matrix's rows, or of each group of them, in float32."""
    if offsets is None:
        return values.sum(0, dtype=torch.float32)
    ones = values.new_ones(1, values.shape[0])
    return matmul(ones, values.T, out_dtype=torch.float32, offsets=offsets)[:, 0]


def as_matrix(values: Tensor) -> Tensor:
    """The values, with their leading dimensions folded into rows."""
    return values[None].flatten(0, -2)


def _wants_gradient(*values: object) -> bool:
    for value in values:  # noqa: SIM110 (a generator would cost a warm call a microsecond)
        if getattr(value, "requires_grad", False):
            return True
    return False


def _flatten(operand: Operand) -> tuple[Any, ...]:
    if isinstance(operand, Tensor):
        return [operand], "", "", list(operand.shape), operand.dtype, False, False
    tensors, (format, shape, *others) = operand.flatten()
    return [t.detach() for t in tensors.values()], " ".join(list(tensors)), format._text, list(shape), *others


def _unflatten(arguments: Sequence[Any]) -> Any:
    leaves, names, text, shape, *others = arguments
    if not text:
        return leaves[0]
    return Outline(restore(text), torch.Size(shape), *others).unflatten(
        dict(zip(names.split(), leaves, strict=True))
    )


def _operands(arguments: Sequence[Any]) -> tuple[Any, ...]:
    return _unflatten(arguments[:_W]), _unflatten(arguments[_W:_BIAS]), *arguments[_BIAS:]


def _run(*arguments: Any) -> Tensor:
    result: Tensor | None = solve(select.plan, *_operands(arguments))
    if result is None:
        raise QdslError("a product needs tensors with memory of their own, and one of these has none")
    return result


def _fake(*arguments: Any) -> Tensor:
    problem = problem_of(*_operands(arguments))
    return torch.empty(problem.shape, dtype=problem.out_dtype, device=problem.device)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    a, w, offsets = inputs[0], inputs[_W], inputs[_BIAS + 1]
    # Each operand's gradient needs only the other, so frozen weights keep no activations alive.
    kept_a = a if w[0].requires_grad else [None] * len(a)
    ctx.save_for_backward(*kept_a, *w, offsets)
    ctx.count, ctx.a, ctx.w, ctx.backend = len(a), inputs[1:_W], inputs[_W + 1 : _BIAS], inputs[_BIAS + 3]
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
