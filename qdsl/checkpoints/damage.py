"""Refusing a weight that comes back from its format wiped out or not finite."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.errors import QdslError

# Zeros have a relative error of 1. Ternary codes have 0.5 to 0.95, and keep 4% or more of the weights.
WORST_ERROR, FEWEST_SURVIVORS = 0.99, 0.01
TALLIED_ELEMENTS = 1 << 16


class Ruined(QdslError):
    """A layer's weight came back from its format as no model could use it."""


def require_usable(name: str, weight: Tensor, q: Quantized) -> None:
    """Refuses a matrix that was quantized elsewhere, if `quantize_layer` would have."""
    tallies: list[list[float]] = []
    tally(tallies, weight, q)
    refuse_faults(q.format, name, tallies)


def tally(tallies: list[list[float]], weight: Tensor, q: Quantized) -> None:
    """Adds the energies of a strip and of its error, and counts its non-zero values before and after."""
    # In pieces on the CPU, where large temporaries would stay in the process's heap.
    height = max(TALLIED_ELEMENTS // max(weight.shape[1], 1) if weight.is_cpu else len(weight), 1)
    for before, after in zip(weight.split(height), q.dequantize().split(height), strict=True):
        energies = [
            vector_norm(each, dtype=torch.float64).item() ** 2 for each in (before, before.float() - after)
        ]
        tallies.append(
            [*energies, before.count_nonzero().item(), before.logical_and(after).count_nonzero().item()]
        )


def refuse_faults(format: Format, name: str, tallies: list[list[float]]) -> None:
    """Refuses a layer by the tallies of all its strips."""
    if fault := _fault([sum(each) for each in zip(*tallies, strict=True)]):
        raise Ruined(f"{format.name} cannot hold {name}: {fault}; skip that layer, or choose another format")


def _fault(totals: list[float]) -> str | None:
    signal, noise, nonzero, survivors = totals
    if not signal < float("inf"):
        return "its weights are not finite to begin with"
    if not noise < float("inf"):
        return "its weights come back not finite"
    if survivors < FEWEST_SURVIVORS * nonzero:
        return f"its weights are wiped out, as {1 - survivors / nonzero:.1%} of them come back as zero"
    if signal and noise >= WORST_ERROR**2 * signal:
        return f"its weights are wiped out, with an error of {(noise / signal) ** 0.5:.3g} times their size"
    return None
