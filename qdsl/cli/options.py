"""Arguments that several commands take."""

import re
from typing import Annotated

import typer

from qdsl.errors import QdslError
from qdsl.model.numbers import DTYPES, Float

Specs = Annotated[list[str], typer.Argument(metavar="SPEC", help="Formats, or files of them.")]
Dtype = Annotated[str, typer.Option(help="bf16, f16 or f32.")]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a name on Hugging Face.")]
Skip = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="Layers to leave as they are, such as '*.down_proj'. May be repeated."),
]


def find_dtype(name: str) -> Float:
    for dtype in DTYPES:
        if dtype.name == name:
            return dtype
    raise QdslError(f"unknown dtype '{name}'; the dtypes are {', '.join(map(str, DTYPES))}")


def parse_shape(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*([0-9]{1,12})\s*[,x]\s*([0-9]{1,12})\s*", text)
    if not found:
        raise QdslError(f"a shape is ROWS,COLS, as in 4096,8192, and not '{text}'")
    return int(found[1]), int(found[2])
