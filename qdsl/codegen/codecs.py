"""Chooses how each type is converted on a target, and collects the functions that a source needs."""

from itertools import pairwise
from math import ldexp

import numpy as np

from qdsl.codegen.names import Names
from qdsl.codegen.targets import Family, Target
from qdsl.codegen.templates import render
from qdsl.model.numbers import BF16, F16, F32, TYPES, Exponent, Float, Integer, Mode, Number, Specials, Table

# The widths of the integers that one of NVIDIA's instructions saturates and packs.
SATURATED_BITS = 8, 4, 2
# Most targets convert several values to these types, and back, with one instruction.
_CAST_BY_CODE = BF16, F16, TYPES["e4m3"], TYPES["e5m2"]


def group_size(type: Number) -> int:
    """The codes that one call of a native pack or unpack converts."""
    return 1 << (32 // type.bits).bit_length() - 1


class Codecs:
    """Names the C functions that convert between values and codes, and defines those that no header has."""

    def __init__(self, target: Target, names: Names) -> None:
        self.definitions: list[str] = []
        self._native = {type: type.name for type in target.native}
        self.has_halves = target.family is Family.CUDA and bool(target.native)
        self.has_fp8 = self.has_halves and TYPES["e4m3"] in target.native
        self._names = names
        self._functions: dict[tuple[str, Number, Mode | Number], str] = {}

    def packer(self, type: Number, mode: Mode) -> str | None:
        """`u32 f(const float* group)`, if the type is native."""
        return f"pack_{self._native[type]}" if mode is Mode.EVEN and type in self._native else None

    def group_encoder(self, type: Number, mode: Mode = Mode.EVEN, few_digits: bool = False) -> str | None:
        """A function like `packer`'s, for any type whose codes cost less in groups than singly.

        With `few_digits` the values have at most 11 significant bits.
        """
        if type in self._native or not self.has_halves:
            return self.packer(type, mode)
        if isinstance(type, Integer):
            return _integer_packer(type, mode)
        if mode is Mode.EVEN and type == TYPES["e2m1"]:
            return f"pack_e2m1_by_halves<{str(few_digits).lower()}>"
        return (
            _packer_by_fp8(type) if mode is Mode.EVEN and isinstance(type, Float) and self.has_fp8 else None
        )

    def search(self, type: Table) -> tuple[str, str | None]:
        """The constant arrays of a table's midpoints, and of its codes unless they are in order."""
        name = self.encoder(type, Mode.EVEN)
        return f"{name}_midpoints", f"{name}_codes" if _search_tree(type)["codes"] else None

    def unpacker(self, type: Number) -> str | None:
        """`void f(u32 word, float* group)`, if the type is native."""
        return f"unpack_{self._native[type]}" if type in self._native else None

    def encoder(self, type: Number, mode: Mode) -> str:
        """`u32 f(float v)`, with a further `u32 random` if the mode is stochastic."""
        if rounds_by_untying(type, mode):
            return self._define("encode", "untied", type, mode, self.encoder(type, Mode.EVEN))
        if type in self._native and _is_next_to_nearest(type, mode):
            nearest, value = self.encoder(type, Mode.EVEN), self.decoder(type)
            return self._define("encode", "nudged", type, mode, nearest, decode=value)
        pack = self.packer(type, mode)
        return self._define("encode", "native" if pack else _encoding(type, mode), type, mode, pack)

    def decoder(self, type: Number) -> str:
        """`float f(u32 code)`."""
        unpack = self.unpacker(type)
        return self._define("decode", "native" if unpack else _decoding(type), type, Mode.EVEN, unpack)

    def rounder(self, type: Number, mode: Mode) -> str:
        """`float f(float v)`, for a type and a mode that `rounds_without_codes`."""
        if type not in _CAST_BY_CODE:
            return self._define("round", "adder", type, mode, None)
        if type == BF16 and (pack := self.packer(type, mode)):
            return self._define("round", "native", type, mode, pack)
        return self._define(
            "round", "by_code", type, mode, self.encoder(type, mode), decode=self.decoder(type)
        )

    def _define(
        self, verb: str, method: str, type: Number, mode: Mode, call: str | None, **calls: str
    ) -> str:
        if (verb, type, mode) not in self._functions:
            name = self._names.fresh(f"{verb}_{type}" + ("" if mode is Mode.EVEN else f"_{mode}"))
            self._functions[verb, type, mode] = name
            facts = _facts(type) | {"call": call, "group": group_size(type), **calls}
            text = render(f"{verb}.j2", method=method, name=name, type=type, mode=mode, **facts)
            self.definitions.append(text.strip())
        return self._functions[verb, type, mode]


def _integer_packer(type: Integer, mode: Mode) -> str | None:
    rounding = {Mode.EVEN: "nearest_int", Mode.ZERO: "truncated_int"}.get(mode)
    if not (rounding and 2 <= type.bits <= 8):
        return None
    parameters = f"{type.bits}, {str(type.signed).lower()}, {rounding}"
    if type.bits in SATURATED_BITS:
        return f"pack_integers<{parameters}>"
    return f"pack_from_bytes<{type.bits}, integers_in_bytes<{parameters}>>"


def _packer_by_fp8(type: Float) -> str | None:
    if type == TYPES["e4m3fnuz"]:
        return "pack_e4m3fnuz_by_fp8"
    bits, man = type.bits, type.man
    if not (type.signed and type.specials is Specials.NONE and man and 3 <= bits <= 8 and _is_moderate(type)):
        return None
    if type.exp <= 1:
        return f"pack_from_bytes<{bits}, steps_in_bytes<{bits}, {1 - type.bias - man}>>"
    method = "floats_in_bytes" if bits <= 7 and man in (2, 3) else "sums_in_bytes"
    return f"pack_from_bytes<{bits}, {method}<{bits}, {man}, {type.bias}>>"


def is_counted(type: Number, mode: Mode) -> bool:
    """Whether a code is what `count_from` gives, once that is saturated."""
    return isinstance(type, Integer) and not type.signed and mode is Mode.EVEN


def carries_at_random(type: Number, mode: Mode) -> bool:
    """Whether a stochastic code and 24 bits of its fraction fit a word."""
    is_small = (
        isinstance(type, Float) and type.signed and type.bits <= 8 and type.saturates and _is_moderate(type)
    )
    return is_small and mode is Mode.STOCHASTIC


def _is_next_to_nearest(type: Number, mode: Mode) -> bool:
    """Whether a mode's code is the nearest or its neighbour, on the side that comparing the values shows."""
    has_two_zeros = isinstance(type, Float) and type.signed and type.specials is not Specials.FNUZ
    return has_two_zeros and mode in (Mode.UP, Mode.DOWN, Mode.ZERO)


def rounds_without_codes(type: Number, mode: Mode) -> bool:
    """Whether a value has a shorter way to the type's nearest than through a code of its own."""
    if isinstance(type, Float) and type.signed and type.man and type.specials is Specials.NONE:
        return mode in (Mode.EVEN, Mode.AWAY, Mode.TOWARD) and _is_moderate(type)
    return type in _CAST_BY_CODE and mode is Mode.EVEN


def rounds_by_untying(type: Number, mode: Mode) -> bool:
    """Whether a mode differs from `even` only at ties, and those are all float32 whose last bit is 0."""
    is_coarse = isinstance(type, Integer) or (isinstance(type, Float) and _is_moderate(type))
    return mode in (Mode.AWAY, Mode.TOWARD) and type.bits <= 16 and is_coarse


def _is_moderate(type: Float) -> bool:
    """Whether the type's range is so far inside float32's that scaling by its powers of two is exact."""
    return 2.0**-60 <= type.smallest <= type.largest <= 2.0**60 and 0 <= type.bias <= 127


def _encoding(type: Number, mode: Mode) -> str:
    match type:
        case Table():
            return "search"
        case Integer():
            return "count" if is_counted(type, mode) else "integer"
        case Exponent():
            return "exponent"
    if type == F32:
        return "bits"
    if type == BF16 and mode is Mode.EVEN:
        return "carry"
    if mode is Mode.EVEN and type.man and type.saturates and _is_moderate(type):
        return "ramps" if type.exp <= 2 and type.specials is Specials.NONE else "adder"
    return "fixed" if carries_at_random(type, mode) else "shift"


def _decoding(type: Number) -> str:
    match type:
        case Table():
            return "table"
        case Integer():
            return "integer"
        case Exponent():
            return "exponent"
    if type in (F32, BF16):
        return "bits"
    return "scale" if _is_moderate(type) else "double"


def _facts(type: Number) -> dict[str, object]:
    """The constants that the templates spell."""
    facts: dict[str, object] = {"mask": (1 << type.bits) - 1}
    if isinstance(type, Table):
        facts |= _search_tree(type)
    if isinstance(type, Float):
        least_normal = ldexp(type.smallest, type.man)
        facts |= {"least_normal": least_normal, "rebias": ldexp(1, 127 - type.bias)}
        facts["ramps"] = _ramps(type, least_normal) if type.exp <= 2 else ()
    return facts


def _ramps(type: Float, least_normal: float) -> list[tuple[float, float, int]]:
    """The runs of evenly spaced values, each as 1 / its length, its start in lengths, and its steps.

    Steps come in powers of two, which keeps the arithmetic exact; so the last run may go one too far.
    """
    ramps = [(0.5 / least_normal, 0.0, 2 << type.man)]
    for binade in range(1, 2**type.exp - 1):
        start, is_top = ldexp(least_normal, binade), binade == 2**type.exp - 2
        ramps.append((2 / start, 2.0, 1) if is_top and type.man == 1 else (1 / start, 1.0, 1 << type.man))
    return ramps


def _search_tree(type: Table) -> dict[str, object]:
    """Midpoints between the sorted values, padded so that a binary search needs no bounds."""
    codes = sorted(range(len(type.values)), key=type.values.__getitem__)
    ordered = [type.values[code] for code in codes]
    midpoints = [float(np.float32((a + b) / 2)) for a, b in pairwise(ordered)]
    spare = (1 << type.bits) - len(codes)
    return {
        "midpoints": midpoints + [float("inf")] * spare,
        "codes": None if codes == sorted(codes) else codes,
        "padded": [*type.values, *[type.values[-1]] * spare],
    }
