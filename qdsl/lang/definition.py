"""A checked format."""

import warnings
from collections.abc import Mapping
from functools import cached_property
from weakref import WeakSet

from qdsl.errors import QdslError
from qdsl.lang.chains import procedure
from qdsl.lang.checker import elaborate
from qdsl.lang.diagnostics import Report
from qdsl.lang.export import export
from qdsl.lang.relayout import relaid
from qdsl.lang.scopes import Entry
from qdsl.model.numbers import DTYPES, Float
from qdsl.model.recipe import Recipe

_warned: WeakSet[Entry] = WeakSet()


class Definition:
    """A format with its parameters bound. Only the type of `x` is still open."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self._recipes: dict[Float, Recipe] = {}
        self._links: list[Entry] = []  # its stages, and then its final format
        self.remarks: dict[str, None] = {}  # on what is legal but cannot be meant, each with its place
        self.recipe(DTYPES[0])

    def __repr__(self) -> str:
        return f"<qdsl definition {self.name}>"

    @property
    def name(self) -> str:
        return self.entry.name

    def recipe(self, dtype: Float) -> Recipe:
        if dtype not in self._recipes:
            if dtype not in DTYPES:
                raise QdslError(f"x must be bf16, f16 or f32, and is {dtype}")
            report = Report()
            recipe, used, _, remarks = elaborate(self.entry, dtype, report)
            self._recipes.setdefault(dtype, recipe or report.fail())
            self.remarks |= dict.fromkeys(map(str, remarks))
            self._links = [entry for entry in used if not procedure(entry).chain]
            for entry in used:
                _warn_if_deprecated(entry)
        return self._recipes[dtype]

    def export(self) -> str:
        """Spec text without comments that holds all that the format uses. `restore` reads it."""
        return self._text

    def divided(self, stages: int) -> tuple[str, str] | None:
        """The texts of two formats that in turn do what this one does. The first stores its first stages.

        None if one stage would be in both.
        """
        first, (*others, last) = self._links[:stages], self._links[stages:]
        if set(first) & set(others):
            return None
        head = dict.fromkeys(others, "yield x") | {last: "staged_values: dtype = x decode = staged_values"}
        return export(self.entry, head), export(self.entry, dict.fromkeys(first, "yield x"))

    def relaid(self, layouts: Mapping[str, str], suffix: str) -> str:
        """The text of the format with these fields in these layouts, and the others linear."""
        return relaid(self.entry, self._links[-1], layouts, suffix)

    @cached_property
    def _text(self) -> str:
        return export(self.entry)


def _warn_if_deprecated(entry: Entry) -> None:
    reason = procedure(entry).deprecation
    if reason is not None and entry not in _warned:
        _warned.add(entry)
        warnings.warn(f"the {entry.kind} '{entry.name}' is deprecated: {reason}", FutureWarning, stacklevel=2)
