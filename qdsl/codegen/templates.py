"""The text in templates/: the kernels' headers, and Jinja templates of codecs and of deployed files."""

import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

from jinja2 import Environment, FunctionLoader, StrictUndefined

from qdsl.codegen.text import literal

_INCLUDE = re.compile(r"^#include <(.+)>$", re.MULTILINE)


def render(template: str, /, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def header_texts() -> Mapping[str, str]:
    headers = files("qdsl.templates").joinpath("include").iterdir()
    return {header.name: header.read_text(encoding="utf-8") for header in headers}


def included_by(text: str) -> dict[str, str]:
    """The headers that a source includes, directly or not."""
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
