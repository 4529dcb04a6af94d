"""The front end: spec text to checked recipes."""

from qdsl.lang.definition import Definition
from qdsl.lang.diagnostics import SpecError
from qdsl.lang.listings import catalogue, formats
from qdsl.lang.loading import load, load_all, parse, restore
from qdsl.lang.releases import released_text
from qdsl.lang.statements import INTERFACE_NAMES

__all__ = [
    "INTERFACE_NAMES",
    "Definition",
    "SpecError",
    "catalogue",
    "formats",
    "load",
    "load_all",
    "parse",
    "released_text",
    "restore",
]
