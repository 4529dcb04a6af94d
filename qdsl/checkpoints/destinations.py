"""The folder that a conversion writes. It is built in a hidden folder inside, and its manifest comes last."""

import filecmp
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from os.path import lexists
from pathlib import Path
from typing import Any

import filelock

from qdsl.checkpoints import files
from qdsl.checkpoints.disk import atomically, json_bytes, read_json, write_json
from qdsl.checkpoints.folders import INDICES, SHARD, UNFINISHED
from qdsl.checkpoints.layers import some
from qdsl.checkpoints.sources import CONFIG, MANIFEST
from qdsl.errors import QdslError
from qdsl.runtime.compile.builds import file_hash

# Beside the staged files. REPLACED is the manifest of the checkpoint that they replace.
LOCK, REPLACED, CALIBRATED = ".lock", ".replaced.json", ".calibrated"


@dataclass(frozen=True)
class Destination:
    """An output folder, and what one conversion will put in it."""

    folder: Path
    manifest: dict[str, Any]  # two conversions with equal manifests write the same shards
    copies: Mapping[str, Path]  # the source's side files
    config: dict[str, Any]

    @property
    def staging(self) -> Path:
        return self.folder / UNFINISHED

    def stamp(self, shard: str) -> str:
        """What marks a file as this shard of this conversion."""
        return f"{self._identity} {shard}"

    def has_staged(self, shard: str) -> bool:
        """Whether an earlier run of this conversion finished the shard, and it is undamaged."""
        return self._is_stamped(self.staging / shard) and files.is_intact(self.staging / shard)

    def stage(self, name: str, content: bytes) -> None:
        with atomically(self.staging / name) as draft:
            draft.write_bytes(content)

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
    def building(self, hopeless: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        """What the body stages becomes the checkpoint. If it fails, that stays unless it is `hopeless`."""
        self._obsolete()
        made = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
        self.staging.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.staging / LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise QdslError(f"another conversion is writing to {self.folder}") from None
        with lock:
            self._sweep(keep=[MANIFEST, CALIBRATED, *self.manifest["shards"]] if self._resumes() else [])
            write_json(self.staging / MANIFEST, self.manifest)
            try:
                yield
            except hopeless:
                shutil.rmtree(self.staging)
                _remove_if_empty(made)
                raise
            self._publish()
        shutil.rmtree(self.staging)

    @cached_property
    def _identity(self) -> str:
        return sha256(json_bytes(self.manifest)).hexdigest()[:16]

    def _is_stamped(self, path: Path) -> bool:
        return _stamp_of(path) == self.stamp(path.name)

    def _resumes(self) -> bool:
        return self.manifest.items() <= _read_or_empty(self.staging / MANIFEST).items()

    def _sweep(self, keep: list[str]) -> None:
        for path in self.staging.iterdir():
            if path.name not in (LOCK, REPLACED, *keep):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def _publish(self) -> None:
        """Moves the staged files in. The two that make a folder a model go first, and come last."""
        checksums = {}
        for name in self.manifest["shards"]:
            if not self._is_stamped(self.staging / name):
                raise QdslError(f"{self.staging / name} is not this conversion's; run it again to resume")
            checksums[name] = files.read_metadata(self.staging / name)[files.CHECKSUM_KEY]
        for name, original in self.copies.items():
            (self.staging / name).parent.mkdir(parents=True, exist_ok=True)
            with atomically(self.staging / name) as draft:
                shutil.copyfile(original, draft)
        self.stage(CONFIG, json_bytes(self.config))
        others = [*self.copies, *(name for name in INDICES if (self.staging / name).exists())]
        checksums |= {name: file_hash(self.staging / name) for name in (*others, CONFIG)}
        listed = [*self.manifest["shards"], *others]
        obsolete = self._obsolete()
        write_json(self.staging / MANIFEST, self.manifest | {"files": listed, "checksums": checksums})
        if (self.folder / MANIFEST).exists():
            (self.folder / MANIFEST).replace(self.staging / REPLACED)
        for path in sorted(obsolete, key=lambda path: path.name != CONFIG):
            path.unlink()
            _remove_if_empty(path.parents[: len(path.parts) - len(self.folder.parts) - 1])
        for name in (*listed, CONFIG, MANIFEST):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.staging / name).replace(self.folder / name)

    def _obsolete(self) -> list[Path]:
        """The files to delete: qdsl's own, unchanged. Refuses if any other stands in the checkpoint's way."""
        old = _read_or_empty(self.folder / MANIFEST) or _read_or_empty(self.staging / REPLACED)
        # Hosts would take a stray shard or index for the model's.
        shards = (path.name for path in self.folder.glob("*") if SHARD.fullmatch(path.name))
        needed = {
            name
            for name in (*self.copies, *shards, *INDICES, CONFIG, MANIFEST)
            if lexists(self.folder / name)
        }
        listed = {name for name in map(str, old.get("files", ())) if _stays_inside(Path(name))}
        own = {name for name in needed | listed if self._is_own(name, old)}
        foreign = {self.folder / name for name in needed - own}
        foreign |= {path for name in self.copies for path in (self.folder / name).parents if path.is_file()}
        if not (self.staging / MANIFEST).exists():
            foreign |= {path for path in self.staging.glob("[!.]*") if path.is_file() and path.stat().st_size}
        if foreign:
            raise QdslError(
                f"qdsl did not write {some(sorted(map(str, foreign)))}, or it has changed since; "
                "move it away, or choose another folder"
            )
        return [self.folder / name for name in own - {MANIFEST}]

    def _is_own(self, name: str, old: Mapping[str, Any]) -> bool:
        """Whether nothing is lost with this file: qdsl wrote it as it is, or is about to."""
        path, checksums = self.folder / name, old.get("checksums", {})
        if not path.is_file():
            return False
        # Release 0.1.0 neither stamped its shards nor recorded checksums.
        is_unrecorded = not checksums and name in old.get("files", ())
        if SHARD.fullmatch(name):
            return files.is_intact(path) and (is_unrecorded or _stamp_of(path) is not None)
        if name == MANIFEST:
            return {"version", "kind", "shards"} <= _read_or_empty(path).keys()
        if checksums.get(name) == file_hash(path):
            return True
        if name == CONFIG:
            found = _read_or_empty(path)
            is_released = bool(old) and not checksums
            return found == self.config or (is_released and _unquantized(found) == _unquantized(self.config))
        if name in INDICES:  # if the manifest has not followed it yet, its shards are stamped
            return is_unrecorded or (
                not lexists(self.folder / MANIFEST) and any(map(_stamp_of, self.folder.glob("*")))
            )
        return name in self.copies and filecmp.cmp(path, self.copies[name], shallow=False)


def _stamp_of(path: Path) -> str | None:
    with suppress(QdslError):
        return files.read_metadata(path).get(files.STAMP_KEY)
    return None


def _read_or_empty(path: Path) -> dict[str, Any]:
    with suppress(QdslError):
        return read_json(path)
    return {}


def _stays_inside(path: Path) -> bool:
    return not path.anchor and ".." not in path.parts


def _unquantized(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key != "quantization_config"}


def _remove_if_empty(folders: Iterable[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
