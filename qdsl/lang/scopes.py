"""Where names are found: in a format, then its file, then the library, then among the built-in ones."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files

from qdsl.lang import declarations, syntax
from qdsl.lang.builtins import BUILT_IN, FUNCTIONS
from qdsl.lang.diagnostics import Problem, Span, SpecText, suggest
from qdsl.lang.parser import Parsed, parse_file
from qdsl.lang.values import UNKNOWN, Declared, Operand, Value, kind_of

_CALLABLE = ("fn", "type")
_FOREIGN = {
    "nearest": "the modes that round to nearest are even, away and toward",
    "round": "rint(v) rounds to a whole number, and TYPE(v) to a type",
    "log": "the natural logarithm is log2(v) * 0.6931472",
    "pow": "for a positive v, write exp(p * log2(v) * 0.6931472)",
    "argmax": "write argmin(-EXPR for i in range(N))",
    "fp4": "the 4-bit float is e2m1",
    "fp6": "the 6-bit floats are e2m3 and e3m2",
    "fp8": "the 8-bit floats are e4m3 and e5m2, and on gfx942 e4m3fnuz and e5m2fnuz",
}
# How torch, NumPy and C spell the built-in types, and what to put in the place of each match.
_TYPE_SPELLINGS = (
    (r"^uint(\d+)(_t)?$", r"u\1"),
    (r"^s?int(\d+)(_t)?$", r"i\1"),
    (r"^(fp|float)(16|32)$", r"f\2"),
    (r"^bfloat16$", "bf16"),
    (r"^half$", "f16"),
    (r"^(fp|float)\d_?u?(e\dm\d(fnuz)?)(fnu?)?(_x2)?$", r"\2"),
    (r"^u?(e\dm\d)(fnu?)?$", r"\1"),
    (r"^(float|f)([468])$", r"fp\2"),
)
_ABSENT = {
    "x": "a fn takes it as an argument, a parameter cannot use it, and 'split' ends its scope",
    "dtype": "a fn takes it as an argument",
}


@dataclass(eq=False)
class Entry(Declared):
    """A declaration in its file."""

    declaration: syntax.Declaration
    tokens: list[Span]
    file: File

    @property
    def name(self) -> str:
        return self.declaration.at.text

    @property
    def kind(self) -> str:
        return self.tokens[0].text

    @cached_property
    def value(self) -> Value:
        """What the declaration's name stands for."""
        match self.declaration:
            case syntax.FloatType():
                return declarations.float_type(self.declaration)
            case syntax.TableType():
                return declarations.table_type(self.declaration)
            case syntax.ConstantArray():
                return declarations.constant_array(self.declaration)
            case syntax.Layout(word=word, alternative=alternative):
                layout = declarations.layout(self.declaration, self._word(word).type() if word else None)
                if alternative:
                    return declarations.with_alternative(layout, alternative, self._other(alternative.layout))
                return layout
        return self

    def _word(self, name: syntax.Name) -> Operand:
        found = self.find(name)
        value = found if found and found.kind == "layout" else Scope(self).lookup(name)
        return Operand(name.at, value, named=True)

    def _other(self, name: syntax.Name) -> Operand:
        found = self.find(name)
        if found and isinstance(found.declaration, syntax.Layout) and found.declaration.alternative:
            raise Problem(name.at, f"'{found.name}' has an alternative of its own", "name a layout without")
        return Operand(name.at, Scope(self).lookup(name), named=True)

    def find(self, name: syntax.Name) -> Entry | None:
        """The declaration that a name in this one refers to."""
        text = name.at.text
        found = self.file.names.get(text)
        if found and found.declaration.at.start >= self.declaration.at.start:
            # `format mxfp8 = mxfp8(...)` means the library's, but a later definition must not be passed over.
            if found is not self or self.file.in_library:
                return None
            found = None
        found = found or (self.file.outer.find(text) if self.file.outer else None)
        return None if found and _calls_built_in(name, found.kind) else found


def _calls_built_in(name: syntax.Name, kind: str) -> bool:
    """Whether a call means the built-in function, which a field called `min` does not hide."""
    return name.called and name.at.text in FUNCTIONS and kind not in _CALLABLE


class File:
    def __init__(
        self, parsed: Iterable[Parsed], outer: File | Library | None, in_library: bool = False
    ) -> None:
        self.outer, self.in_library = outer, in_library
        self.entries = [Entry(*each, self) for each in parsed]
        self.names = {entry.name: entry for entry in reversed(self.entries)}

    def find(self, name: str) -> Entry | None:
        return self.names.get(name) or (self.outer.find(name) if self.outer else None)

    def visible(self) -> Iterator[str]:
        yield from self.names
        yield from self.outer.visible() if self.outer else ()


class Library:
    """Files that form one scope. A file is parsed only when one of its names is used."""

    _OPENING = re.compile(
        r'^(?:deprecated\s+"[^"\n]*"\s+)?(?:type|layout|fn|format|stage|array)\s+([A-Za-z]\w*)', re.MULTILINE
    )

    def __init__(self, sources: Iterable[SpecText]) -> None:
        self.sources = list(sources)
        self._files: dict[SpecText, File] = {}
        self._homes: dict[str, list[Span]] = {}
        for source in self.sources:
            for found in self._OPENING.finditer(source.text):
                self._homes.setdefault(found[1], []).append(Span(source, found.start(1), found[1]))

    def file(self, source: SpecText) -> File:
        if source not in self._files:
            self._files.setdefault(source, File(parse_file(source), self, in_library=True))
        return self._files[source]

    def find(self, name: str) -> Entry | None:
        if name not in self._homes:
            return None
        home, *others = self._homes[name]
        if others:
            raise Problem(others[0], f"the library defines '{name}' twice", f"the first is at {home}")
        return self.file(home.source).names.get(name)

    def visible(self) -> Iterator[str]:
        return iter(self._homes)

    def entries(self) -> list[Entry]:
        """The public declarations, file by file."""
        entries = (entry for source in self.sources for entry in self.file(source).entries)
        return [entry for entry in entries if not entry.name.startswith("_")]


@cache
def library() -> Library:
    paths = sorted((path for path in files("qdsl.specs").iterdir() if path.name.endswith(".qdsl")), key=str)
    return Library(SpecText(f"specs/{path.name}", path.read_text(encoding="utf-8-sig")) for path in paths)


class Scope:
    """The names inside one use of a fn, a stage or a format."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.values: dict[str, Value] = {}
        self.places: dict[str, Span] = {}
        self._ended: dict[str, Span] = {}

    def define(self, at: Span, value: Value) -> None:
        check_new(at, self.places.get(at.text))
        self.values[at.text], self.places[at.text] = value, at

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Forgets at its end the names that are defined meanwhile."""
        count = len(self.places)
        try:
            yield
        finally:
            while len(self.places) > count:
                name, at = self.places.popitem()
                del self.values[name]
                self._ended[name] = at

    def hide(self, names: Iterable[str]) -> None:
        """Takes names out of scope, though they stay taken."""
        for name in names:
            if self.values.pop(name, None) is not None and name in self.places:
                self._ended[name] = self.places[name]

    def lookup(self, name: syntax.Name) -> Value:
        text = name.at.text
        if text in self.values:
            value = self.values[text]
            if value is UNKNOWN or not name.called:
                return value
            return FUNCTIONS[text] if _calls_built_in(name, kind_of(value).partition(" ")[2]) else value
        if text in self.places and not name.called:
            raise self._unknown(name.at)
        if entry := self.entry.find(name):
            return entry.value
        if text in BUILT_IN:
            return BUILT_IN[text]
        raise self._unknown(name.at)

    def _unknown(self, at: Span) -> Problem:
        if at.text in _ABSENT:
            return Problem(at, f"'{at.text}' is not in scope here", _ABSENT[at.text])
        if at.text in self._ended:
            hint = f"it is defined on line {self._ended[at.text].line}, for another loop or other columns"
            return Problem(at, f"'{at.text}' is not in scope here", hint)
        declared, later = self.entry.declaration, self.entry.file.names.get(at.text)
        statements = declared.statements if isinstance(declared, syntax.Procedure | syntax.Function) else ()
        places = [name for statement in statements for name in syntax.defined_by(statement)]
        places += [later.declaration.at] if later else []
        for place in places:
            if place.text == at.text:
                hint = (
                    f"its definition is on line {place.line}"
                    if place.start > at.start
                    else "it cannot use itself"
                )
                return Problem(at, f"'{at.text}' is used before it is defined", hint)
        if foreign := _foreign(at.text.lower()):
            return Problem(at, f"unknown name '{at.text}'", foreign)
        others = (name for name in self.entry.file.visible() if name != self.entry.name)
        known = [*self.values, *others, *BUILT_IN, "rows", "cols"]
        return Problem(at, f"unknown name '{at.text}'", suggest(at.text, known, "define it before this use"))


def _foreign(name: str) -> str | None:
    """A hint for a name that other languages and libraries have."""
    for pattern, ours in _TYPE_SPELLINGS:
        name, count = re.subn(pattern, ours, name)
        if count and name in BUILT_IN:
            return f"did you mean '{name}'?"
    return _FOREIGN.get(name)


def check_new(at: Span, earlier: Span | None) -> None:
    if at.text in syntax.RESERVED:
        raise Problem(at, f"'{at.text}' is a reserved word", "choose another name")
    if earlier:
        raise Problem(at, f"'{at.text}' is already defined", f"the first is on line {earlier.line}")
