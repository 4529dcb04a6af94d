"""Prints the IR as C++, for CUDA and HIP alike. Nothing else turns a kernel's statements into text."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from qdsl.codegen import ir
from qdsl.codegen.text import call, literal, subscript

# The columns, less indentation, of a list of parameters or constants, and of an unrolled statement.
_LIST_WIDTH, _EACH_WIDTH = 104, 106

_LOADS = {ir.Space.GLOBAL: "load", ir.Space.SHARED: "copy_in"}
_STORES = {ir.Space.GLOBAL: "store", ir.Space.SHARED: "copy_out"}


def print_unit(unit: ir.TranslationUnit) -> str:
    paragraphs = [
        [f"// {comment}" for comment in unit.comments],
        *filter(None, [[f"#define {name} {value}" for name, value in unit.settings.items()]]),
        [f"#include <{header}>" for header in unit.headers],
        *([codec] for codec in unit.codecs),
        *(
            [f"CONSTANT float {name}[] = {{", _wrapped(map(literal, values)) + "};"]
            for name, values in unit.constants.items()
        ),
        *map(_kernel, unit.kernels),
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs) + "\n"


def _kernel(kernel: ir.KernelFunction) -> list[str]:
    bounds = call("KERNEL", kernel.threads, *filter(None, [kernel.resident]))
    parameters = _wrapped(f"{type} {name}" for type, name in kernel.parameters)
    head = f"{bounds} void {kernel.name}(\n{parameters})"
    return [f"// {kernel.summary}", *_braced(head, kernel.body)]


def _wrapped(items: Iterable[str]) -> str:
    """A list that breaks only between its items."""
    text = ", ".join(item.replace(" ", "~") for item in items)
    lines = textwrap.wrap(text, _LIST_WIDTH, break_long_words=False, break_on_hyphens=False)
    return "\n".join(f"    {line}" for line in lines).replace("~", " ")


def _lines(statement: ir.Statement) -> list[str]:
    match statement:
        case ir.BlankLine():
            return [""]
        case ir.Comment(text):
            return [f"// {text}"]
        case ir.Each():
            return _each(statement)
        case ir.For():
            return _nested(_loop_head(statement), statement.body, own_line=True)
        case ir.Lambda(name, parameters, body):
            *lines, closing = _braced(
                f"const auto {name} = [=]({', '.join(map(' '.join, parameters))})", body
            )
            return [*lines, f"{closing};"]
        case ir.While(conditions, body):
            return _nested(_test("while", conditions), body)
        case ir.If(conditions, body, otherwise) if otherwise:
            *first, closing = _braced(_test("if", conditions), body)
            return [*first, *_braced(f"{closing} else", otherwise)]
        case ir.If(conditions, body):
            return _nested(_test("if", conditions), body, own_line=isinstance(body, ir.Each | ir.For))
        case ir.Define(remark=remark) if remark:
            return [f"{_simple(statement)};  // {remark}"]
    return [f"{_simple(statement)};"]


def _simple(s: ir.Statement) -> object:
    """A statement that holds no others, less its semicolon."""
    match s:
        case ir.Define():
            values = (name if value is None else f"{name} = {value}" for name, value in s.values.items())
            return f"{'' if s.mutable else 'const '}{s.type} {', '.join(values)}"
        case ir.DefineArray():
            return f"{s.type} {subscript(s.name, *s.shape)}{' = {}' if s.zeroed else ''}"
        case ir.DefineFunction():
            return f"const auto {s.name} = [](u32 n) {{ return {s.value}; }}"
        case ir.Assign():
            return f"{s.target} {s.operator}= {s.value}"
        case ir.Together():
            return ", ".join(str(_simple(assignment)) for assignment in s.assignments)
        case ir.Evaluate():
            return s.call
        case ir.SharedBuffer():
            alignment = f"alignas({s.alignment}) " if s.alignment else ""
            return f"{alignment}SHARED {s.type} {subscript(s.name, *s.shape)}"
        case ir.Load():
            return call(f"{_LOADS[s.space]}<{s.nbytes}, {s.piece}>", s.words, s.address)
        case ir.Store():
            return call(f"{_STORES[s.space]}<{s.nbytes}, {s.piece}>", s.address, s.words)
        case ir.StoreClipped():
            return call(f"store_some<{s.nbytes}>", s.address, s.words, s.room)
        case ir.CopyToGlobal():
            return call(f"forward<{s.nbytes}>", s.address, s.shared)
        case ir.Barrier():
            return call("barrier")
        case ir.Break():
            return "break"
        case ir.Return():
            return "return" if s.value is None else f"return {s.value}"
    raise TypeError(f"the printer does not know {s}")


def _each(each: ir.Each) -> list[str]:
    """One line if that fits, and otherwise the loop, the test and the statement each on its own."""
    parts = [_loop_head(ir.unrolled(each.size))] if each.size > 1 else []
    parts += [_test("if", each.conditions)] if each.conditions else []
    parts.append(f"{_simple(each.statement)};")
    line = " ".join(parts)
    return [line] if len(line) <= _EACH_WIDTH else ["  " * depth + part for depth, part in enumerate(parts)]


def _loop_head(loop: ir.For) -> str:
    pragma = "UNROLL " if loop.unroll is True else f'_Pragma("unroll {loop.unroll}") ' if loop.unroll else ""
    step = {None: f"{loop.counter}++", 0: ""}.get(loop.step, f"{loop.counter} += {loop.step}")
    rest = "".join(f"; {clause}".rstrip() for clause in (" && ".join(loop.conditions), step))
    return f"{pragma}for ({loop.type} {loop.counter} = {loop.start}{rest})"


def _test(keyword: str, conditions: Sequence[str]) -> str:
    return f"{keyword} ({' && '.join(conditions)})"


def _nested(head: str, body: ir.Nested, own_line: bool = False) -> list[str]:
    if not isinstance(body, ir.Statement):
        return _braced(head, body)
    first, *rest = _lines(body)
    return [head, *_indented([body])] if own_line or rest else [f"{head} {first}"]


def _braced(head: str, body: ir.Nested) -> list[str]:
    return [f"{head} {{", *_indented([body] if isinstance(body, ir.Statement) else body), "}"]


def _indented(statements: Iterable[ir.Statement]) -> Iterator[str]:
    return (line and f"  {line}" for statement in statements for line in _lines(statement))
