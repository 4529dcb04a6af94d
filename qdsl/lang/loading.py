"""From what a user names, writes or has stored, to definitions."""

import os.path
import re
from pathlib import Path

from qdsl.lang import limits, syntax
from qdsl.lang.checker import check_entry, check_file
from qdsl.lang.definition import Definition
from qdsl.lang.diagnostics import Report, Span, SpecError, SpecText, suggest
from qdsl.lang.listings import formats
from qdsl.lang.parser import Parsed, parse_chain, parse_file
from qdsl.lang.scopes import Entry, File, Library, library

# An export also holds parts of the library, and spaces between its tokens.
_EXPORT_CHARACTERS = 4 * limits.SPEC_CHARACTERS


def load(spec: str | Path) -> Definition:
    """The format of a name, a call or a chain, alone or after `FILE:`. A bare file means its last."""
    return Definition(_entries(spec)[-1])


def load_all(spec: str | Path) -> list[Definition]:
    """The formats that a spec names: as `load`, but a bare file means all of its own."""
    return [Definition(entry) for entry in _entries(spec)]


def parse(text: str, name: str | None = None) -> Definition:
    """The last format in a spec's text, unless one is named."""
    if not isinstance(text, str):
        raise SpecError(f"a spec's text must be a str, and is {type(text).__name__}")
    return Definition(_select(_source("<spec>", text), library(), name)[-1])


def restore(text: str) -> Definition:
    """The definition that `Definition.export` gave this text for. The library plays no part."""
    return Definition(_select(_source("<stored spec>", text, _EXPORT_CHARACTERS), None, None)[-1])


def _entries(spec: str | Path) -> list[Entry]:
    if not isinstance(spec, str | Path):
        raise SpecError(f"a spec must be a name or a path, and is {type(spec).__name__}")
    text = str(spec)
    path, colon, request = text.rpartition(":")  # a chain has no colon, but a folder's name may
    if _is_path(text) or (isinstance(spec, Path) and (not colon or os.path.isfile(text))):  # noqa: PTH113
        return _select(_read(text), library(), None)
    if colon:
        return _select(_read(path), library(), request)
    return [_request(text, library())]


def _is_path(text: str) -> bool:
    """Whether a spec names a file. One that is called `mxfp8` does not hide the library's format."""
    if text.endswith(".qdsl") or ("/" in text and not {"(", ":"} & set(text)):
        return True
    return not text.isidentifier() and os.path.exists(text)  # noqa: PTH110


def _read(path: str) -> SpecText:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            return _source(path, file.read(limits.SPEC_CHARACTERS + 1))
    except UnicodeDecodeError as error:
        raise SpecError(f"{path}: cannot be read as UTF-8 text; save it in that encoding") from error
    except (OSError, ValueError) as error:
        raise SpecError(f"{path}: {getattr(error, 'strerror', error)}") from error


def _source(name: str, text: str, limit: int = limits.SPEC_CHARACTERS) -> SpecText:
    if len(text) > limit:
        raise SpecError(f"{name}: the spec is too long; the limit is {limit} characters")
    return SpecText(name, re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")))


def _select(source: SpecText, outer: Library | None, request: str | None) -> list[Entry]:
    file, report = File(parse_file(source), outer), Report()
    check_file(file, report)
    report.finish()
    formats = [entry for entry in file.entries if entry.kind == "format"]
    if request is None:
        if not formats:
            raise SpecError(f"{source.name}: there is no format in it")
        return formats
    if request.isidentifier() and request not in file.names:
        hint = suggest(request, file.names, f"it has: {', '.join(entry.name for entry in formats) or 'none'}")
        raise SpecError(f"{source.name} has no format '{request}'; {hint}")
    return [_request(request, file)]


def _request(text: str, outer: File | Library) -> Entry:
    """The format that a chain stands for: an alias of it, in a file of its own."""
    source, report = _source("<format>", text), Report()
    chain, tokens = parse_chain(source)
    entry = None
    with report:
        entry = outer.find(tokens[0].text) if len(tokens) == 1 else None
    if not entry and len(tokens) == 1 and isinstance(outer, Library) and not report.problems:
        hint = suggest(
            tokens[0].text, formats(), "`qdsl list` shows the library, and a file's name ends in .qdsl"
        )
        raise SpecError(f"unknown format '{tokens[0].text}'; {hint}")
    if not entry or entry.kind != "format":
        keyword, name, equals = (Span(source, -1, word) for word in ("format", _name_of(tokens), "="))
        alias = syntax.Procedure(name, "format", (), chain=chain)
        (entry,) = File([Parsed(alias, [keyword, name, equals, *tokens])], outer).entries
    check_entry(entry, report)
    report.finish()
    return entry


def _name_of(tokens: list[Span]) -> str:
    """The name of a chain: rms_norm_mx_e2m1 for `rms_norm | mx(element = e2m1)`."""
    text = re.sub(r"\w+ = ", "", " ".join(token.text for token in tokens))
    return "_".join(re.findall(r"\w+", text))[: limits.NAME_CHARACTERS]
