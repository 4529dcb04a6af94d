"""What a layer's inputs say about the errors that its weight can afford."""

from collections.abc import Sequence

import torch
from torch import Tensor

# As in GPTQ, this share of the diagonal's mean is added to the diagonal.
DAMPING = 0.01


def second_moments(inputs: Sequence[Tensor]) -> Tensor:
    """The mean of x.T @ x over the rows of these matrices. Without any rows, it is the identity."""
    cols, count = inputs[0].shape[1], sum(map(len, inputs))
    if not count:
        return torch.eye(cols, device=inputs[0].device)
    total = inputs[0].new_zeros(cols, cols, dtype=torch.float32)
    for rows in map(Tensor.float, inputs):
        total.addmm_(rows.T, rows, alpha=1 / count)
    return total


def regularize(moments: Tensor, count: int) -> None:
    """Turns the second moments of `count` tokens into a positive definite Hessian, in place.

    Few tokens show correlations that are not there, so these count for less the fewer the tokens a column.
    """
    diagonal = moments.diagonal()
    damped = diagonal + (DAMPING * diagonal.mean()).clamp(min=torch.finfo().tiny)
    moments *= count / (count + len(moments))
    diagonal.copy_(damped)
