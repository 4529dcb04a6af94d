"""The compiler as a command, for ninja and for make.

python -m qdsl.runtime TARGET                                  names the compiler, or fails for want of one
python -m qdsl.runtime TARGET NAME BINARY SOURCE [HEADER]...   compiles, through the cache
"""

import sys
from pathlib import Path

from qdsl.codegen.program import Source
from qdsl.codegen.targets import Target
from qdsl.errors import QdslError
from qdsl.runtime.compile.cache import publish
from qdsl.runtime.compile.compilers import compile_source, find_compiler
from qdsl.runtime.gpu.hardware import target_for


def compile_files(target: Target, name: str, binary: str, source: str, *headers: str) -> None:
    texts = {Path(header).name: Path(header).read_text(encoding="utf-8") for header in headers}
    publish(
        Path(binary), compile_source(Source(name, target, Path(source).read_text(encoding="utf-8"), texts))
    )


def main(target: str, *arguments: str) -> None:
    if arguments:
        compile_files(target_for(target), *arguments)
    else:
        compiler = find_compiler(target_for(target))
        print(compiler.kind, compiler.version)


if __name__ == "__main__":
    if len(sys.argv) - 1 in (0, 2, 3):
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except (QdslError, OSError) as error:
        sys.exit(str(error))
