"""Converting a model, shard by shard."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

from qdsl.api.formats import Format, require_format
from qdsl.checkpoints.disk import atomically, open_tensors, write_json
from qdsl.checkpoints.files import Contents
from qdsl.checkpoints.folders import Destination
from qdsl.checkpoints.plans import Plan, make_plan
from qdsl.checkpoints.ranks import Rank
from qdsl.checkpoints.sources import CONFIG, INDEX, open_source, read_tensor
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
) -> Plan:
    """Write `model` to the folder `out` with its layers' weights in `format`, or resume doing so."""
    plan = make_plan(open_source(model), require_format("format", format), kind, skip)
    destination = Destination(Path(out), plan.manifest)
    if destination.folder.resolve() == plan.source.folder.resolve():
        raise QdslError(f"{out} is the model's own folder; choose another for the output")
    if not overwrite:
        destination.require_vacant()
    rank.wait_for_all()
    with destination.building() if rank.index == 0 else nullcontext():
        rank.wait_for_all()
        shards = list(zip(plan.source.shards, plan.shards, strict=True))
        for shard, name in shards[rank.index :: rank.count]:
            if not (destination.staging / name).exists():
                _convert_shard(plan, shard, destination.staging / name, rank, progress)
        rank.wait_for_all()
        if rank.index == 0:
            _write_side_files(plan, destination.staging)
    return plan


def _convert_shard(plan: Plan, shard: Path, path: Path, rank: Rank, progress: Progress) -> None:
    contents, names = Contents(), plan.source.shards[shard]
    layers = {f"{layer}.weight": layer for layer in plan.layers}
    for done, name in enumerate(names, 1):
        if name not in layers:
            contents.add(name, read_tensor(shard, name))
        elif plan.scheme:
            plan.scheme.add(contents, layers[name], plan.quantize(read_tensor(shard, name).to(rank.device)))
        else:
            contents.add(name, plan.quantize(read_tensor(shard, name).to(rank.device)))
        progress(path.name, done, len(names))
    contents.write(path)


def _write_side_files(plan: Plan, folder: Path) -> None:
    for file in plan.source.side_files:
        with atomically(folder / file.name) as draft:
            shutil.copyfile(file, draft)
    if plan.has_index:
        write_json(folder / INDEX, _index([folder / name for name in plan.shards]))
    write_json(folder / CONFIG, plan.config)


def _index(shards: list[Path]) -> dict[str, object]:
    homes, size = {}, 0
    for shard in shards:
        with open_tensors(shard) as file:
            for key in file.keys():  # noqa: SIM118
                homes[key] = shard.name
                size += file.get_tensor(key).nbytes
    return {"metadata": {"total_size": size}, "weight_map": homes}
