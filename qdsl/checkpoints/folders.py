"""Converted folders. One is built in a hidden folder inside itself, and its manifest arrives last."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import torch

from qdsl.checkpoints.disk import read_json, write_json
from qdsl.checkpoints.files import Tensors, check_version, load_file
from qdsl.checkpoints.sources import CONFIG
from qdsl.errors import QdslError

MANIFEST, UNFINISHED, LOCK = "qdsl.json", ".unfinished", "lock"

_WEIGHT_FILE = re.compile(r"(model|qdsl)(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def load_folder(folder: str | Path, device: torch.device | str | int = "cpu") -> Tensors:
    """The state dict of a model that `convert` wrote. A quantized weight is [outputs, inputs]."""
    manifest = Path(folder, MANIFEST)
    if not manifest.is_file():
        if Path(folder, UNFINISHED).is_dir():
            raise QdslError(f"{folder} is unfinished; run the same `qdsl convert` again to resume it")
        raise QdslError(f"{folder} has no {MANIFEST}, so `qdsl convert` did not write it")
    content = read_json(manifest)
    check_version(manifest, content.get("version"))
    if not isinstance(content.get("shards"), list):
        raise QdslError(f"{manifest} is damaged: it lists no shards")
    shards = (load_file(Path(folder, str(shard)), device) for shard in content["shards"])
    return {name: value for shard in shards for name, value in shard.items()}


@dataclass(frozen=True)
class Destination:
    folder: Path
    manifest: dict[str, Any]  # two conversions with equal manifests write the same tensors

    @property
    def staging(self) -> Path:
        return self.folder / UNFINISHED

    def require_vacant(self) -> None:
        """Passes an empty folder, and one where this same conversion was interrupted."""
        if self._resumes() or not self.folder.exists():
            return
        if (self.staging / MANIFEST).exists():
            reason = "holds an unfinished conversion of another model, or with other options"
            raise QdslError(f"{self.folder} {reason}; pass --overwrite to start again")
        if any(path != self.staging for path in self.folder.iterdir()):
            raise QdslError(f"{self.folder} is not empty; pass --overwrite to replace the checkpoint in it")

    @contextmanager
    def building(self) -> Iterator[None]:
        """What the body leaves in `staging` becomes the checkpoint, unless the body fails."""
        self.staging.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.staging / LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise QdslError(f"another conversion is writing to {self.folder}") from None
        with lock:
            self._sweep(keep=[MANIFEST, *self.manifest["shards"]] if self._resumes() else [])
            write_json(self.staging / MANIFEST, self.manifest)
            yield
            self._publish()
        shutil.rmtree(self.staging)

    def _resumes(self) -> bool:
        staged = self.staging / MANIFEST
        return staged.exists() and read_json(staged) == self.manifest

    def _sweep(self, keep: list[str]) -> None:
        for path in self.staging.iterdir():
            if path.name not in (LOCK, *keep):
                path.unlink()

    def _publish(self) -> None:
        """No reader takes a folder for a model without the last two files, so they go first and come last."""
        listed = []
        with suppress(QdslError):
            listed = read_json(self.folder / MANIFEST).get("files", [])
        for name in (MANIFEST, CONFIG):
            (self.folder / name).unlink(missing_ok=True)
        for path in self.folder.iterdir():
            if path.name in listed or _WEIGHT_FILE.fullmatch(path.name):
                path.unlink()
        for name in (*self.manifest["files"], CONFIG, MANIFEST):
            (self.staging / name).replace(self.folder / name)
