"""A report as a table and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import pairwise
from math import inf, isfinite
from pathlib import Path
from typing import Any

from qdsl.checkpoints.calibrated import unreached_note
from qdsl.checkpoints.disk import json_bytes
from qdsl.evaluation.results import Report, Result
from qdsl.runtime.outputs import write_output


def summary(report: Report) -> str:
    share = report.quantized_parameters / report.parameters
    heading = (
        f"{report.model}: {share:.0%} of the parameters quantized{conditions(report)}; "
        f"{report.tokens} tokens in windows of {report.context}"
    )
    header = ["format", "method", "bits", "model bits", "SNR dB", "worst layer", "perplexity", "KL"]
    bits = (
        f"{each:.3f}" for each in (report.original_bits_per_weight, report.original_model_bits_per_weight)
    )
    rows = [header, ["original", "", *bits, "", "", f"{report.original_perplexity:.3f}", ""]]
    rows += map(_row, report.results)
    if len(report.results) > 1:
        for row, cell in zip(rows, ["KL less previous", "", "", *_differences(report.results)], strict=True):
            row.append(cell)
    return "\n\n".join(filter(None, [heading, _table(rows, left=2), "\n".join(_notes(report))]))


def by_layer(report: Report) -> str:
    results = report.results
    layers = dict.fromkeys(layer for result in results for layer in result.layer_snr_db)
    rows = ([name, *(f"{r.layer_snr_db.get(name, inf):.2f}" for r in results)] for name in layers)
    return _table([["SNR dB", *(f"{r.format} {r.method}".strip() for r in results)], *rows], left=1)


def save_json(report: Report, path: Path) -> None:
    write_output(path, json_bytes(_without_specials(asdict(report))))


def conditions(report: Report) -> str:
    """What all the rows have in common, as clauses that follow the model's name."""
    clauses = [f"{glob} in {format}" for glob, format in report.layers.items()]
    clauses += [f"their inputs in {report.activations}"] if report.activations else []
    clauses += [f"the KV cache in {report.kv}"] if report.kv else []
    return "".join(f", {clause}" for clause in clauses)


def _notes(report: Report) -> Iterator[str]:
    for each in report.results:
        if count := each.rounded_twice:
            yield f"{each.format} quantizes {count} layers a second time, as it cannot hold their values"
    yield from unreached_note(list(dict.fromkeys(name for each in report.results for name in each.unreached)))
    for name in report.sees_later_tokens:
        yield (
            f"{name} takes a scale from many tokens of a window, as a tensor-wide one does, so a token sees "
            "later ones; generation cannot, and may score differently"
        )


def _row(result: Result) -> list[str]:
    return [
        result.format,
        result.method,
        f"{result.bits_per_weight:.3f}",
        f"{result.model_bits_per_weight:.3f}",
        f"{result.snr_db:.2f}",
        f"{min(result.layer_snr_db.values(), default=inf):.2f}",
        f"{result.perplexity:.3f} ± {result.perplexity_error:.3f}",
        f"{result.kl_divergence:.4f} ± {result.kl_error:.4f}",
    ]


def _differences(results: list[Result]) -> Iterator[str]:
    for number, (previous, result) in enumerate(pairwise(results)):
        yield f"{result.kl_divergence - previous.kl_divergence:+.4f} ± {result.paired_kl_errors[number]:.4f}"


def _table(rows: list[list[str]], left: int) -> str:
    """The first `left` columns are text, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        [*map(str.ljust, row[:left], widths), *map(str.rjust, row[left:], widths[left:])] for row in rows
    )
    return "\n".join("  ".join(line).rstrip() for line in lines)


def _without_specials(value: Any) -> Any:
    """The value with None for each infinity and NaN, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _without_specials(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_specials(each) for each in value]
    return None if isinstance(value, float) and not isfinite(value) else value
