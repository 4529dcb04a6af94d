"""A plan, printed as one Python function with no loop in it. For `quantize`, in short:

def launch(arguments):
    x = arguments[1]["x"]
    if not alike(x): return None
    rows, x_at = x.numel() // 256, address(x)
    if not (2 <= rows <= 8192 and x_at % 16 == 0): return None
    scale, data = empty((rows, 1), (1, 1), f32), empty((rows, 256), (256, 1), e4m3)
    run(address(scale), address(data), x_at, 256, rows, 256, (rows + 3) // 4, 1, 1)
    return {"scale": scale, "data": data}
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from math import inf, prod
from typing import Any

from qdsl.dispatch import torch_private
from qdsl.dispatch.guards import Bounds, Guards
from qdsl.dispatch.tracing import Arguments, SymbolicTensor, after
from qdsl.model.calls import Call
from qdsl.model.symbols import SPELLINGS, Guard, Symbol

# It takes the call's arguments, and returns None if they fail a guard.
Launcher = Callable[..., Any]

# Looking up addresses in a set costs about as much as so many lines of arithmetic on them.
_FEW_LINES, _MOST_REMEMBERED = 6, 256


def launcher(arguments: Arguments, recorded: Sequence[Guard], result: Any) -> Launcher:
    """The function that tests the guards, makes the deferred calls and returns `result`."""
    tensors = list(arguments.tensors.values())
    guards = Guards(recorded, tensors)
    script = _Script(guards)
    script.require(*arguments.conditions)
    script.require(*(f"type({text}) is {script.spell(kind)}" for text, kind in arguments.types))
    shapes, strides = [guards.fixed(t.shape) for t in tensors], [guards.fixed(t.strides) for t in tensors]
    alike = torch_private.tensor_guard([t.real for t in tensors if t.real is not None], shapes, strides)
    script.require(script.call(alike, tensors))
    script.lines = ["try:", *(f"    {line}" for line in script.lines), "except KeyError: return None"]
    for tensor, shape in zip(tensors, shapes, strict=True):
        script.count_elements(tensor, shape)
    # Sizes come first, since arithmetic may divide by one.
    script.bound([each for each in guards.bounds if each[0].operation not in SPELLINGS])
    computed = [each for each in guards.bounds if each[0].operation in SPELLINGS]
    with script.remembered([symbol for symbol, _ in computed]):
        script.bound(computed)
    compared = [(script.spell(left), sign, script.spell(right)) for left, sign, right in guards.comparisons]
    script.require(*(" ".join(parts) for parts in compared if parts[0] != parts[2]))
    script.lines.append(f"return {script.spell(result)}")
    text = "\n    ".join(["def launch(arguments):", *script.lines])
    exec(compile(text, "<qdsl plan>", "exec"), script.constants)
    return script.constants.pop("launch")  # type: ignore[no-any-return]


class _Script:
    """Lines of Python, and the constants that they name."""

    def __init__(self, guards: Guards) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self._guards = guards
        self._variables: dict[object, str] = {}  # by their text, or for a call with effects by its identity
        self._texts: dict[int, str] = {}  # quicker ways to some symbols, by identity

    def require(self, *conditions: str) -> None:
        if conditions:
            self.lines.append(f"if not ({' and '.join(dict.fromkeys(conditions))}): return None")

    def bound(self, guards: Sequence[tuple[Symbol, Bounds]]) -> None:
        """Requires symbols to lie within bounds."""
        bounds: dict[str, Bounds] = {}
        for symbol, (low, high) in guards:
            least, most = bounds.get(text := self.spell(symbol), (low, high))
            bounds[text] = max(low, least), min(high, most)
        self.require(*(_within(text, *limits) for text, limits in bounds.items()))

    @contextmanager
    def remembered(self, symbols: Sequence[Symbol]) -> Iterator[None]:
        """Tests of these symbols, which if they are long are skipped for values that have passed before."""
        leaves = "".join(f"{text}, " for text in dict.fromkeys(map(self.spell, _leaves(symbols))))
        first, variables = len(self.lines), dict(self._variables)
        yield
        if len(self.lines) - first > _FEW_LINES:
            passed, tests = self.spell(set()), self.lines[first:]
            tests += [
                f"if len({passed}) >= {_MOST_REMEMBERED}: {passed}.clear()",
                f"{passed}.add(({leaves}))",
            ]
            self.lines[first:] = [f"if ({leaves}) not in {passed}:", *(f"    {line}" for line in tests)]
            self._variables = variables

    def count_elements(self, tensor: SymbolicTensor, shape: Sequence[int | None]) -> None:
        """Has a tensor's one free size found from `numel`, which takes half as long as `shape`."""
        if shape.count(None) == 1 and (rest := prod(n for n in shape if n is not None)):
            size, name = tensor.shape[shape.index(None)], self.spell(tensor)
            self._texts[id(size)] = f"{name}.numel()" + f" // {rest}" * (rest > 1)

    def call(self, function: Callable[..., Any], args: Sequence[Any]) -> str:
        return f"{self.spell(function)}({', '.join(map(self.spell, args))})"

    def spell(self, value: Any) -> str:
        """An expression for the value. The calls that it needs are added to the lines."""
        value = self._guards.simplify(value.symbol if isinstance(value, SymbolicTensor) else value)
        if isinstance(value, Symbol):
            return self._symbol(value)
        if isinstance(value, dict):
            return f"{{{', '.join(f'{name!r}: {self.spell(part)}' for name, part in value.items())}}}"
        if type(value) in (tuple, list):
            return f"({''.join(self.spell(part) + ', ' for part in value)})"
        if _is_symbolic(value):
            return self.call(type(value), _parts(value))
        if value is None or type(value) in (int, bool):
            return repr(value)
        self.constants[name := f"constant{id(value)}"] = value
        return name

    def _symbol(self, symbol: Symbol) -> str:
        operation, args = symbol.operation, symbol.args
        if id(symbol) in self._texts:
            return self._variable(self._texts[id(symbol)])
        if operation is after:
            return [self.spell(arg) for arg in args][1]
        if isinstance(operation, str):
            return self._variable(operation.format(*map(self.spell, args)) if args else operation)
        if operation in SPELLINGS:
            return self._variable(SPELLINGS[operation].format(*map(self.spell, args)))
        if symbol.value is not None:
            return self._variable(self.call(operation, args))
        return self._variables.get(id(symbol)) or self._variable(self.call(operation, args), id(symbol))

    def _variable(self, text: str, key: object = None) -> str:
        if (key or text) not in self._variables:
            self._variables[key or text] = f"variable{len(self.lines)}"
            self.lines.append(f"{self._variables[key or text]} = {text}")
        return self._variables[key or text]


def _leaves(values: Sequence[Any]) -> Iterator[Symbol]:
    """The symbols that the values' arithmetic starts from."""
    for value in (value for value in values if isinstance(value, Symbol)):
        yield from _leaves(value.args) if value.operation in SPELLINGS else [value]


def _within(text: str, low: float, high: float) -> str:
    if low == high:
        return f"{text} == {low}" if low else f"not {text}"
    return f"{f'{low} <= ' if low > -inf else ''}{text}{f' <= {high}' if high < inf else ''}"


def _parts(value: Any) -> Sequence[Any]:
    """What a container holds, in its constructor's order."""
    if isinstance(value, Call):
        return [getattr(value, field.name) for field in fields(value)]
    return (
        list(value.values()) if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    )


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, Symbol | SymbolicTensor) or any(map(_is_symbolic, _parts(value)))
