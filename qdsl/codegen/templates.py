"""Access to the kernels' text."""

import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

import numpy as np
from jinja2 import Environment, FunctionLoader, StrictUndefined

_INCLUDE = re.compile(r"^#include <(.+)>$", re.MULTILINE)


def literal(value: float) -> str:
    """A float32 as C."""
    if not np.isfinite(value):
        return "-INFINITE" if value < 0 else "INFINITE"
    if value and not 1e-4 <= abs(value) < 1e8 and abs(np.frexp(value)[0]) == 0.5:
        return f"{'-' * (value < 0)}0x1p{np.frexp(value)[1] - 1}f"
    return f"{np.float32(value)!s}f"


def render(template: str, /, **values: object) -> str:
    return _environment().get_template(template).render(values)


def macro(template: str, name: str, /, **values: object) -> str:
    return str(getattr(_environment().get_template(template).module, name)(**values))


@cache
def header_texts() -> Mapping[str, str]:
    headers = files("qdsl.templates").joinpath("include").iterdir()
    return {header.name: header.read_text(encoding="utf-8") for header in headers}


def included_by(text: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in _INCLUDE.findall(text):
        found |= {name: header_texts()[name], **included_by(header_texts()[name])}
    return found


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FunctionLoader(
            lambda name: files("qdsl.templates").joinpath(name).read_text(encoding="utf-8")
        ),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        optimized=False,  # folding constants takes longer than it saves
    )
    environment.filters |= {"literal": literal, "hex": hex}
    return environment
