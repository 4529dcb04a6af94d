"""The text that release 0.1.0 exported for a format. Its layers' states hold a hash of that text.

The text has the library's declarations in it, and those have since been mended. So the user's own are
exported again, against the library as it was.
"""

import re
from functools import cache
from importlib.resources import files

from qdsl.lang.definition import Definition
from qdsl.lang.diagnostics import SpecText
from qdsl.lang.export import distinct_names, export, find_references, line
from qdsl.lang.parser import parse_file
from qdsl.lang.scopes import Entry, File, Library, library

# What an export adds to the earlier of two declarations with one name.
_SUFFIX = re.compile(r"_\d+$")


def released_text(definition: Definition) -> str:
    """A format's text in 0.1.0. If it uses what that release lacked, no state can match the text."""
    root = definition.entry
    references = find_references(root, lambda entry: not _library_name(entry))
    shared = {entry: name for entry in references if (name := _library_name(entry))}
    if root in shared:
        released = _released().find(shared[root])
        return export(released) if released else ""
    own = sorted(references.keys() - shared, key=lambda entry: (entry is root, entry.declaration.at.start))
    names = distinct_names(own) | shared
    text = "".join(line(entry, references[entry], names) for entry in own)
    return export(File(parse_file(SpecText("<stored spec>", text)), _released()).entries[-1])


@cache
def _released() -> Library:
    text = files("qdsl.specs").joinpath("0.1.0.txt").read_text(encoding="utf-8")
    return Library(SpecText("specs/0.1.0.txt", paragraph) for paragraph in text.split("\n\n"))


def _library_name(entry: Entry) -> str | None:
    """The library's name for a declaration that is its own. A restored format has copies of those."""
    if entry.file.in_library:
        return entry.name
    if entry.file.outer is None:
        for name in (entry.name, _SUFFIX.sub("", entry.name)):
            if (original := library().find(name)) and _stems(original) == _stems(entry):
                return name
    return None


def _stems(entry: Entry) -> list[str]:
    return [re.sub(r"(_\d+)+$", "", token.text) for token in entry.tokens]
