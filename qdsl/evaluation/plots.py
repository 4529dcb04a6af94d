"""A report as a plot of quality against bits."""

from io import BytesIO
from math import inf, isfinite
from pathlib import Path
from typing import Any

from qdsl.checkpoints.calibrated import GPTQ
from qdsl.checkpoints.extras import require
from qdsl.errors import QdslError
from qdsl.evaluation.reports import conditions
from qdsl.evaluation.results import Report, Result
from qdsl.runtime.outputs import write_output

_MARKERS = "osD^vP<>X*h"
# Points of equal bits stand this share of the axis apart, so that their error bars show.
_GAP = 0.022


def check_plot(path: Path) -> None:
    """Raises now what `save_plot` would raise after all the work."""
    kinds = _new_figure().canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in kinds:
        raise QdslError(f"cannot plot to {path}: its name must end in .png, .svg, .pdf or the like")


def save_plot(report: Report, path: Path) -> None:
    """A format has one colour and marker, which is hollow for its other rows if one is calibrated."""
    figure, results = _new_figure(), report.results
    left, right = figure.subplots(1, 2)
    formats = list(dict.fromkeys(result.format for result in results))
    has_both = len({result.method == GPTQ for result in results}) > 1
    marks, labels = [], []
    for result, bits in zip(results, _places(results), strict=True):
        number = formats.index(result.format)
        style = {
            "marker": _MARKERS[number % len(_MARKERS)],
            "color": f"C{number}",
            "linestyle": "",
            "capsize": 2,
        }
        style["markerfacecolor"] = "white" if has_both and result.method != GPTQ else style["color"]
        marks.append(left.errorbar(bits, result.kl_divergence, _finite(result.kl_error), **style))
        right.errorbar(bits, result.perplexity, _finite(result.perplexity_error), **style)
        labels.append(f"{result.format} {result.method}".strip())
    marks.append(right.axhline(report.original_perplexity, color="gray", linestyle="--", linewidth=1))
    left.set(ylabel="KL divergence from the original (nats a token)")
    if any(0 < result.kl_divergence < inf for result in results):
        left.set_yscale("log")
    right.set(ylabel="Perplexity")
    for axes in (left, right):
        axes.set_xlabel("Bits per weight (ties are spread apart)")
        axes.grid(alpha=0.3, which="both")
    legend = figure.legend(marks, [*labels, "original"], loc="outside right center", frameon=False)
    for label in legend.get_texts():
        label.set_parse_math(False)
    figure.suptitle(f"{report.model}{conditions(report)}: lower is better", parse_math=False)
    figure.savefig(image := BytesIO(), format=path.suffix[1:].lower(), dpi=110)
    write_output(path, image.getvalue())


def _places(results: list[Result]) -> list[float]:
    """Each row's bits, with the formats that tie spread around their value."""
    bits = {result.format: round(result.bits_per_weight, 3) for result in results}
    gap = _GAP * (max(bits.values(), default=0) - min(bits.values(), default=0) or 1)
    ties = {format: [other for other in bits if bits[other] == own] for format, own in bits.items()}
    shifts = {format: alike.index(format) - (len(alike) - 1) / 2 for format, alike in ties.items()}
    return [result.bits_per_weight + gap * shifts[result.format] for result in results]


def _finite(error: float) -> float:
    return error if isfinite(error) else 0


def _new_figure() -> Any:
    """An empty figure. It is made without pyplot, and so needs no display."""
    return require("matplotlib.figure", "plotting").Figure(figsize=(11, 4.4), layout="constrained")
