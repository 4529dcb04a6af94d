"""Converting a model, shard by shard."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

from qdsl.api.formats import Format, require_format
from qdsl.checkpoints.chunked import Shared
from qdsl.checkpoints.destinations import Destination
from qdsl.checkpoints.disk import json_bytes, open_tensors
from qdsl.checkpoints.files import Contents
from qdsl.checkpoints.outputs import Output
from qdsl.checkpoints.plans import Conversion, make_plan
from qdsl.checkpoints.ranks import Rank
from qdsl.checkpoints.sources import INDEX, Reader, open_source
from qdsl.checkpoints.weights import Ruined, shared_scales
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
    skip: Sequence[str] = (),
    overwrite: bool = False,
    rank: Rank = _ALONE,
    progress: Progress = lambda *_: None,
) -> Conversion:
    """Write `model` to the folder `out` with its layers' weights in `format`, or resume doing so."""
    source = open_source(model)
    if Path(out).resolve() == source.folder.resolve():
        raise QdslError(f"{out} is the model's own folder; choose another for the output")
    plan = make_plan(source, require_format("format", format), kind, skip)
    copies = {name: source.folder / name for name in source.side_files(Path(out))}
    destination = Destination(Path(out), plan.manifest, copies, plan.config)
    if not overwrite:
        destination.require_vacant()
    rank.wait_for_all()
    # No second run could get past a ruined layer, so its work is not kept, unless other ranks are at it.
    with (
        destination.building(hopeless=(Ruined,) if rank.count == 1 else ())
        if rank.index == 0
        else nullcontext()
    ):
        rank.wait_for_all()
        for name, outputs in _by_shard(plan)[rank.index :: rank.count]:
            if not destination.has_staged(name):
                contents = _convert_shard(plan, name, outputs, rank, progress)
                contents.write(destination.staging / name, destination.stamp(name))
                del contents  # or two shards would be in memory at once
        rank.wait_for_all()
        if rank.index == 0 and plan.has_index:
            destination.stage(INDEX, json_bytes(_index([destination.staging / name for name in plan.shards])))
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
    plan: Conversion, name: str, outputs: list[Output], rank: Rank, progress: Progress
) -> Contents:
    contents, device = Contents(), rank.device
    scales: dict[tuple[Output, ...], Shared | None] = {}
    with Reader(plan.source) as reader:
        for done, output in enumerate(outputs, 1):
            if output.layer is None:
                contents.add(output.key, output.make(reader.read).clone())
            else:
                if (group := plan.outputs.fused[output]) not in scales:
                    matrices = (each.make(reader.read).to(device) for each in group)
                    scales[group] = shared_scales(plan.format, matrices) if len(group) > 1 else None
                q = plan.quantize(output.make(reader.read).to(device), output.name, scales[group])
                if plan.scheme:
                    plan.scheme.add(contents, output.name, q)
                else:
                    contents.add(output.key, q)
            progress(name, done, len(outputs))
    return contents


def _index(shards: list[Path]) -> dict[str, object]:
    homes, size = {}, 0
    for shard in shards:
        with open_tensors(shard) as file:
            for key in file.keys():  # noqa: SIM118
                homes[key] = shard.name
                size += file.get_tensor(key).nbytes
    return {"metadata": {"total_size": size}, "weight_map": homes}
