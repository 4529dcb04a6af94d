"""A report as a table, as JSON and as a plot."""

from dataclasses import asdict
from io import BytesIO
from math import isfinite
from pathlib import Path
from typing import Any

from qdsl.checkpoints.disk import json_bytes
from qdsl.checkpoints.extras import require
from qdsl.errors import QdslError
from qdsl.evaluation.comparison import Report, Result
from qdsl.runtime.outputs import write_output

_MARKERS = "osD^vP<>X*h"


def summary(report: Report) -> str:
    share = report.quantized_parameters / report.parameters
    inputs = f", their inputs in {report.activations}" if report.activations else ""
    heading = (
        f"{report.model}: {share:.0%} of the parameters quantized{inputs}; "
        f"{report.tokens} tokens in windows of {report.context}"
    )
    header = ["format", "bits", "SNR dB", "worst layer", "perplexity", "KL"]
    original = [
        "original",
        f"{report.original_bits_per_weight:.3f}",
        "",
        "",
        f"{report.original_perplexity:.3f}",
        "",
    ]
    notes = [
        f"{each.format} quantizes {each.rounded_twice} layers a second time, as it cannot hold their values"
        for each in report.results
        if each.rounded_twice
    ]
    table = _table([header, original, *map(_row, report.results)])
    return "\n\n".join([heading, table, *["\n".join(notes)] * bool(notes)])


def by_layer(report: Report) -> str:
    results = report.results
    layers = results[0].layer_snr_db if results else ()
    rows = ([layer, *(f"{r.layer_snr_db[layer]:.2f}" for r in results)] for layer in layers)
    return _table([["SNR dB", *(result.format for result in results)], *rows])


def save_json(report: Report, path: Path) -> None:
    write_output(path, json_bytes(_without_specials(asdict(report))))


def check_plot(path: Path) -> None:
    """Raises now what `save_plot` would raise after all the work."""
    kinds = _new_figure().canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in kinds:
        raise QdslError(f"cannot plot to {path}: its name must end in .png, .svg, .pdf or the like")


def save_plot(report: Report, path: Path) -> None:
    figure = _new_figure()
    left, right = figure.subplots(1, 2)
    marks = []
    ranked = sorted(report.results, key=lambda result: -result.kl_divergence)
    for i, result in enumerate(ranked):
        style = {"marker": _MARKERS[i % len(_MARKERS)], "color": f"C{i}", "linestyle": "", "markersize": 7}
        marks += left.plot(result.bits_per_weight, result.kl_divergence, **style)
        right.plot(result.bits_per_weight, result.perplexity, **style)
    marks.append(right.axhline(report.original_perplexity, color="gray", linestyle="--", linewidth=1))
    left.set(ylabel="KL divergence from the original (nats a token)")
    if any(0 < result.kl_divergence < float("inf") for result in ranked):
        left.set_yscale("log")
    right.set(ylabel="Perplexity")
    for axes in (left, right):
        axes.set_xlabel("Bits per weight")
        axes.grid(alpha=0.3)
    labels = [*(result.format for result in ranked), "original"]
    for label in figure.legend(marks, labels, loc="outside right center", frameon=False).get_texts():
        label.set_parse_math(False)
    inputs = f", activations in {report.activations}" if report.activations else ""
    figure.suptitle(f"{report.model}{inputs}: lower is better", parse_math=False)
    figure.savefig(image := BytesIO(), format=path.suffix[1:].lower(), dpi=110)
    write_output(path, image.getvalue())


def _new_figure() -> Any:
    """An empty figure. It is made without pyplot, and so needs no display."""
    return require("matplotlib.figure", "plotting").Figure(figsize=(11, 4.4), layout="constrained")


def _row(result: Result) -> list[str]:
    return [
        result.format,
        f"{result.bits_per_weight:.3f}",
        f"{result.snr_db:.2f}",
        f"{min(result.layer_snr_db.values()):.2f}",
        f"{result.perplexity:.3f}",
        f"{result.kl_divergence:.4f}",
    ]


def _table(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def _without_specials(value: Any) -> Any:
    """The value with None for each infinity and NaN, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _without_specials(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_specials(each) for each in value]
    return None if isinstance(value, float) and not isfinite(value) else value
