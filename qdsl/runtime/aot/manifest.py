"""The list of what `qdsl build` has written into a folder, which tells its own files from the user's."""

import os
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from qdsl.errors import QdslError
from qdsl.runtime.compile.builds import file_hash
from qdsl.runtime.compile.cache import publish

FILE = ".qdsl.sha256"  # in the format of sha256sum
_UNWRITTEN = "0" * 64


class Manifest:
    def __init__(self, folder: Path, built_before: bool) -> None:
        """In a folder that was built before and has no manifest, any file may be ours, and may be edited."""
        self.folder, path = folder, folder / FILE
        lines = path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else []
        self._hashes = {name: hashed for hashed, _, name in (line.partition("  ") for line in lines)}
        self._claims_all = built_before and not lines

    def clear(self, names: Iterable[str]) -> list[Path]:
        """Frees these names, and returns the backups that it made of edited files.

        A file that qdsl never wrote is refused, before anything has changed.
        """
        taken = [name for name in names if os.path.lexists(self.folder / name)]
        for name in taken:
            if name not in self._hashes and not self._claims_all:
                raise QdslError(
                    f"{self.folder / name} is in the way, and `qdsl build` did not write it; "
                    "move it, or choose another folder with --out"
                )
        backups = []
        for name in taken:
            path = self.folder / name
            if self._hash(name) == self._hashes.get(name):
                path.unlink()
            else:
                numbered = (path.with_name(f"{path.name}.~{number}~") for number in count(1))
                backups.append(path.rename(next(free for free in numbered if not os.path.lexists(free))))
        return backups

    def record(self, names: Iterable[str]) -> None:
        """Lists these files as they are now. One that does not exist yet is claimed."""
        updated = self._hashes | {name: self._hash(name) or _UNWRITTEN for name in names}
        if updated != self._hashes:
            self._hashes = updated
            publish(self.folder / FILE, "".join(f"{h}  {name}\n" for name, h in updated.items()).encode())

    def _hash(self, name: str) -> str:
        """A file's hash, which is empty for what is not a plain file."""
        path = self.folder / name
        return file_hash(path) if path.is_file() and not path.is_symlink() else ""
