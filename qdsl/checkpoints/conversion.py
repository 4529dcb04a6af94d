"""Converting a model, shard by shard."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from qdsl.api.formats import Format, require_format
from qdsl.checkpoints.calibrated import (
    CannotStart,
    Method,
    StagedLayers,
    as_calibration,
    calibration_package,
    unreached_note,
)
from qdsl.checkpoints.chunked import Shared
from qdsl.checkpoints.damage import Ruined
from qdsl.checkpoints.destinations import CALIBRATED, Destination
from qdsl.checkpoints.disk import json_bytes, open_tensors
from qdsl.checkpoints.files import ROUNDED_KEY, STAMP_KEY, Contents, read_metadata
from qdsl.checkpoints.gguf_conversion import GgufConversion, convert_gguf
from qdsl.checkpoints.gguf_files import SUFFIX, is_gguf
from qdsl.checkpoints.outputs import Output, Quantizeds
from qdsl.checkpoints.plans import Conversion, make_plan
from qdsl.checkpoints.ranks import Rank
from qdsl.checkpoints.sources import Reader, open_source
from qdsl.checkpoints.standins import StandIn, plain
from qdsl.checkpoints.weights import shared_scales
from qdsl.errors import QdslError

# Is told what is being worked on, how many of its steps are done, and how many it has.
Progress = Callable[[str, int, int], None]

_ALONE = Rank()


def convert(
    model: str | Path,
    format: Format,
    out: str | Path,
    *,
    kind: str | None = None,
    activations: Format | None = None,
    skip: Sequence[str] = (),
    layers: Mapping[str, Format] | None = None,
    calibrate: Method = None,
    overwrite: bool = False,
    rank: Rank = _ALONE,
    progress: Progress = lambda *_: None,
) -> Conversion | GgufConversion:
    """Write `model` to `out` with its layers' weights in `format`, or resume doing so.

    A folder becomes a folder, and a GGUF file a GGUF file. `layers` has other formats, by globs of names.
    `calibrate` is "gptq", or its settings.
    """
    require_format("format", format)
    globs = {glob: require_format(f"the format for '{glob}'", each) for glob, each in (layers or {}).items()}
    calibration = as_calibration(calibrate)
    if is_gguf(Path(model)):
        if kind or activations or rank.count > 1:
            raise QdslError("a GGUF file is converted by one process, without --as or --activations")
        return convert_gguf(
            Path(model), format, Path(out), skip, globs, calibration, overwrite, rank.device, progress
        )
    if Path(out).suffix.lower() == SUFFIX:
        raise QdslError(f"{out} needs a GGUF file as its model; llama.cpp's convert_hf_to_gguf.py writes one")
    source = open_source(model)
    if Path(out).resolve() == source.folder.resolve():
        raise QdslError(f"{out} is the model's own folder; choose another for the output")
    inputs = activations and require_format("activations", activations)
    plan = make_plan(source, format, inputs, kind, skip, globs, calibration)
    if calibration:
        calibration_package().check_calibration(plan.formats)
    copies = {name: source.folder / name for name in source.side_files(Path(out))}
    destination = Destination(Path(out), plan.manifest, copies, plan.config)
    if not overwrite:
        destination.require_vacant()
    rank.wait_for_all()
    # No second run could get past a ruined layer, so its work is not kept, unless other ranks are at it.
    with (
        destination.building(hopeless=(Ruined, CannotStart) if rank.count == 1 else ())
        if rank.index == 0
        else nullcontext()
    ):
        folder = destination.staging / CALIBRATED
        if calibration and rank.index == 0:
            unreached = calibration_package().calibrate_source(
                plan, calibration, folder, rank.device, progress
            )
            plan = replace(plan, notes=[*plan.notes, *unreached_note([layer.name for layer in unreached])])
        rank.wait_for_all()
        calibrated = StagedLayers(folder, plan.chosen)
        for name, outputs in _by_shard(plan)[rank.index :: rank.count]:
            if not destination.has_staged(name):
                contents, twice = _convert_shard(plan, name, outputs, calibrated, rank, progress)
                notes = {STAMP_KEY: destination.stamp(name), ROUNDED_KEY: str(twice)}
                contents.write(destination.staging / name, notes)
                del contents  # or two shards would be in memory at once
        rank.wait_for_all()
        if rank.index == 0:
            staged = [destination.staging / name for name in plan.shards]
            plan = replace(
                plan, rounded_twice=sum(int(read_metadata(each).get(ROUNDED_KEY, 0)) for each in staged)
            )
            if plan.index:
                destination.stage(plan.index, json_bytes(_index(staged)))
    return plan


def _by_shard(plan: Conversion) -> list[tuple[str, list[Output]]]:
    homes = {
        key: name for name, keys in zip(plan.shards, plan.source.shards.values(), strict=True) for key in keys
    }
    outputs = defaultdict(list)
    for output in plan.outputs.tensors:
        outputs[homes[output.sources[0]]].append(output)
    return [(name, outputs[name]) for name in plan.shards]


def _convert_shard(
    plan: Conversion, name: str, outputs: list[Output], calibrated: Quantizeds, rank: Rank, progress: Progress
) -> tuple[Contents, int]:
    """A shard's contents, and how many of its weights were quantized a second time."""
    contents, device, twice = Contents(), rank.device, 0
    scales: dict[tuple[Output, ...], Shared | None] = {}
    with Reader(plan.source) as reader:
        for done, output in enumerate(outputs, 1):
            weight = output.make(reader.read)
            if (format := plan.outputs.formats.get(output)) is None:
                contents.add(output.key, plain(weight).clone())
            elif (q := plan.repack(format, weight, device)) is not None:
                plan.add(contents, output, q)
            elif output.layer in calibrated:
                plan.add(contents, output, plan.in_scheme(output.taken_from(calibrated).to(device)))
                twice += isinstance(weight, StandIn)
            else:
                if (group := plan.outputs.fused[output]) not in scales:
                    matrices = (plain(each.make(reader.read).to(device)) for each in group)
                    scales[group] = shared_scales(format, matrices) if len(group) > 1 else None
                q = plan.quantize(format, plain(weight.to(device)), output.name, scales[group])
                plan.add(contents, output, q)
                twice += isinstance(weight, StandIn)
            progress(name, done, len(outputs))
    return contents, twice


def _index(shards: list[Path]) -> dict[str, object]:
    homes, size = {}, 0
    for shard in shards:
        with open_tensors(shard) as file:
            for key in file.keys():  # noqa: SIM118
                homes[key] = shard.name
                size += file.get_tensor(key).nbytes
    return {"metadata": {"total_size": size}, "weight_map": homes}
