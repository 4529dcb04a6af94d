"""The printer lays statements out as a person would, and nothing else prints any."""

import ast
import re
from pathlib import Path

from qdsl import codegen
from qdsl.codegen import ir
from qdsl.codegen.printer import print_unit
from qdsl.runtime.compile.compilers import compile_source
from tests.support.programs import job_of, program_of

GENERATOR = Path(codegen.__file__).parent
TEMPLATES = Path(__file__).parents[2] / "templates"

# What only a statement has: its semicolon, a keyword that begins one, a block or an indented line.
STATEMENT = re.compile(r";\s*(\n|$)|\b(for|if|while) \(|\b(SHARED|UNROLL|KERNEL|_Pragma)\b|\) \{|\n +")


def strings(path):
    """Those of a module, but for docstrings."""
    tree = ast.parse(path.read_text())
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in docstrings)
    return [node.value for node in constants if isinstance(node.value, str)]


def test_only_the_printer_has_the_text_of_statements():
    assert {path.name for path in GENERATOR.rglob("*.py") if any(map(STATEMENT.search, strings(path)))} == {
        "printer.py"
    }


def test_only_the_last_step_prints():
    assert {path.name for path in GENERATOR.rglob("*.py") if "codegen.printer" in path.read_text()} == {
        "assembly.py"
    }


def test_templates_hold_only_functions_of_one_value_or_code():
    """They are a library, as the headers are, and know nothing of threads or memory."""
    for text in (path.read_text() for path in TEMPLATES.glob("*.j2")):
        assert len(re.findall(r"^DEVICE ", text, re.MULTILINE)) == 1
        assert not re.search(r"\b(KERNEL|SHARED|barrier|thread\w*|workgroup\w*|load|store)\b", text)


def test_nested_statements_are_indented_and_long_ones_broken():
    long = ir.Store(ir.Space.SHARED, "tile + " + " + ".join(["offset"] * 5), "words[i]", 16, 8)
    roles = ir.If(["thread < 32"], [ir.Each(4, long, ["i < n"])], [ir.Barrier(), ir.If(["done"], ir.Break())])
    body = [ir.For("u32", "n", 0, ["n < turns", "ready"], 2, unroll=4, body=[ir.BlankLine(), roles])]
    kernel = ir.KernelFunction("k", "a toy", [("u8*", "out"), ("u64", "turns")], 64, 2, body)
    assert print_unit(ir.TranslationUnit(["First."], ["kernel.h"], (), {"ends": [1.0, -0.5]}, [kernel])) == (
        """// First.

#include <kernel.h>

CONSTANT float ends[] = {
    1.0f, -0.5f};

// a toy
KERNEL(64, 2) void k(
    u8* out, u64 turns) {
  _Pragma("unroll 4") for (u32 n = 0; n < turns && ready; n += 2) {

    if (thread < 32) {
      UNROLL for (int i = 0; i < 4; i++)
        if (i < n)
          copy_out<16, 8>(tile + offset + offset + offset + offset + offset, words[i]);
    } else {
      barrier();
      if (done) break;
    }
  }
}
"""
    )


def test_the_longest_name_is_not_broken_in_a_list_of_parameters():
    name = "n" * 100
    spec = f"format f {{ {name}: i8 = x  decode = {name} }}"
    assert compile_source(program_of(job_of(spec, "dequantize")).source)
