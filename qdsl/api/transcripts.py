"""One call written out as a Python function with no loop in it, since loops would cost more than the launch.

For `q.dequantize()` the function reads, in short:

    def replay(q, dtype, ...):
        if type(q) is not Quantized or dtype is not None or ...: return None
        data, scale = ...
        if not alike(data, scale) or data.data_ptr() % 16 != 0 or ...: return None
        out = allocate()
        launch(data.data_ptr(), scale.data_ptr(), out.data_ptr())
        return out
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch._C._dynamo.guards import TensorGuards

from qdsl.api.formats import Format
from qdsl.dispatch import memory
from qdsl.dispatch.eager import Launched, number_bits
from qdsl.model.calls import VECTOR_BYTES

_TENSORS = Tensor, torch.nn.Parameter
_NUMBERS = int, float
_BY_VALUE = str, torch.Size
_BY_IDENTITY = type(None), bool, torch.dtype, Format, *_NUMBERS


class UnrepeatableError(Exception):
    """The call took or gave something that cannot be followed from its arguments to its launch."""


def transcribe(arguments: Sequence[Any], launched: Launched, result: object) -> Callable[..., Any]:
    """A function that makes the same launch and result from arguments like these, or else returns None."""
    script = _Script([value for value in launched.values.values() if type(value) in _NUMBERS])
    parameters = [f"argument{i}" for i in range(len(arguments))]
    for parameter, argument in zip(parameters, arguments, strict=True):
        script.match(parameter, argument)
    script.match_tensors()
    words = _check_memory(script, launched)
    checks = len(script.lines)
    _launch(script, launched, words)
    lines = [
        f"def replay({', '.join(parameters)}):",
        " try:",
        *(f"  {line}" for line in script.lines[:checks]),
        " except KeyError: return None",
        *(f" {line}" for line in script.lines[checks:]),
        f" return {script.spell(result)}",
    ]
    # The interpreter specialises code for one set of globals, so each replay gets a copy.
    return FunctionType(_compiled("\n".join(lines)).replace(), script.constants)


class _Script:
    """Lines of Python, and the names that they give to the values of the recorded call.

    An object whose class lists its constructor's arguments in `_fields` is followed into them.
    """

    def __init__(self, launched_numbers: list[float]) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self._launched_numbers = set(map(id, launched_numbers))
        self._variables: dict[int, str] = {}  # of tensors and numbers, by identity
        self._tensors: dict[str, Tensor] = {}
        self._objects: dict[str, str] = {}  # the arguments that have fields, by their spelling

    def constant(self, value: object) -> str:
        for name, known in self.constants.items():
            if known is value or (type(known) is type(value) in _BY_VALUE and known == value):
                return name
        name = f"constant{len(self.constants)}"
        self.constants[name] = value
        return name

    def assign(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        name = f"variable{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def follow(self, expression: str, value: object) -> str:
        """A variable that stands for a tensor or a number from here on."""
        name = self._variables[id(value)] = self.assign(expression)
        return name

    def address(self, tensor: str) -> str:
        return f"{self.constant(Tensor.data_ptr)}({tensor})"

    def require(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return None")

    def match(self, expression: str, value: Any) -> None:
        """Requires the expression to be like the value, but for the tensors, which are compared together."""
        kind = type(value)
        if id(value) in self._variables:
            # Nothing says which of its two places the launch took it from, nor what a number meant in each.
            pinned = f" is {self.constant(value)}" if kind in _NUMBERS else ""
            self.require(f"{expression} is {self.spell(value)}{pinned}")
        elif kind in _TENSORS:
            self._tensors[self.follow(expression, value)] = value
        elif id(value) in self._launched_numbers:
            self.require(f"type({self.follow(expression, value)}) is {kind.__name__}")
        elif kind in _BY_VALUE + _BY_IDENTITY:
            self.require(f"{expression} {'==' if kind in _BY_VALUE else 'is'} {self.spell(value)}")
        else:
            self._match_parts(self.assign(expression), value)

    def match_tensors(self) -> None:
        """In one call, torch compares their classes, dtypes, devices, shapes, strides and dispatch keys.

        The keys include those that tracing and functorch set for the thread, but not always those of modes.
        """
        tensors = self._tensors.values()
        sizes: Any = [list(tensor.shape) for tensor in tensors]
        strides: Any = [list(tensor.stride()) for tensor in tensors]
        guards = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
        self.require(f"{self.constant(guards.check)}({', '.join(self._tensors)})")
        self.require(f"not {self.constant(_len_torch_dispatch_stack)}()")

    def spell(self, value: Any) -> str:
        """An expression for the value's counterpart in a later call."""
        kind = type(value)
        if id(value) in self._variables:
            return self._variables[id(value)]
        if kind in _BY_VALUE + _BY_IDENTITY:
            return repr(value) if value is None or kind is bool else self.constant(value)
        if kind is dict:
            return f"{{{', '.join(f'{self.spell(k)}: {self.spell(v)}' for k, v in value.items())}}}"
        parts = "".join(f"{self.spell(part)}, " for part in _parts(value).values())
        if kind is tuple:
            return f"({parts})"
        made = f"{self.constant(kind)}({parts})"
        return self._objects.get(made, made)

    def _match_parts(self, name: str, value: Any) -> None:
        kind = type(value)
        self.require(f"type({name}) is {self.constant(kind)}")
        if kind in (dict, tuple):
            self.require(f"len({name}) == {len(value)}" if value else f"not {name}")
        for path, part in _parts(value).items():
            self.match(name + path, part)
        if kind not in (dict, tuple):
            self._objects[self.spell(value)] = name


def _parts(value: Any) -> dict[str, Any]:
    """What a value holds, by the text that takes each from it."""
    if type(value) is dict and all(type(key) is str for key in value):
        return {f"[{key!r}]": part for key, part in value.items()}
    if type(value) is tuple:
        return {f"[{i}]": part for i, part in enumerate(value)}
    if hasattr(type(value), "_fields"):
        return {f".{field}": getattr(value, field) for field in value._fields}
    raise UnrepeatableError


def _check_memory(script: _Script, launched: Launched) -> list[str]:
    """Requires the alignment, the room and the distances that the launch needs, and gives its first words."""
    words = []
    for name, value in launched.values.items():
        if isinstance(value, Tensor):
            words.append(script.assign(script.address(script.spell(value))))
            script.require(f"{words[-1]} & {VECTOR_BYTES - 1} == {value.data_ptr() % VECTOR_BYTES}")
        else:
            words.append(f"{script.constant(number_bits)}({script.spell(name)}, {script.spell(value)})")
    for name, view in launched.padded.items():
        tensor = script.spell(launched.values[name])
        script.require(f"{script.constant(memory.has_room)}({tensor}, {script.constant(view)})")
    for out, other, out_bytes, other_bytes, may_coincide in launched.launch.hazards:
        distance = script.assign(f"{words[other]} - {words[out]}")
        apart = f"{distance} >= {script.constant(out_bytes)} or {distance} <= {script.constant(-other_bytes)}"
        script.require(f"{apart} or not {distance}" if may_coincide else apart)
    return words


def _launch(script: _Script, launched: Launched, words: list[str]) -> None:
    launch = launched.launch
    fresh = [script.follow(f"{script.constant(new)}()", launched.results[name]) for name, new in launch.fresh]
    words = [*words, *map(script.constant, launch.constants), *map(script.address, fresh)]
    script.lines.append(f"{script.constant(launch.run)}({', '.join(words)})")


@lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    """Sizes are constants and not text, so other shapes share the work."""
    names: dict[str, FunctionType] = {}
    exec(compile(text, "<qdsl replay>", "exec"), names)
    return names["replay"].__code__
