"""Random types and layouts, with the lines that declare them."""

from qdsl.model.numbers import TYPES, Mode, Specials
from qdsl.verify.formulas import Choices

_USUAL = "e4m3", "e2m1", "i8", "u4", "e5m2", "bf16", "f16", "f32"
_ENTRIES = [0, 1, -1, 0.5, -0.3, 2, 3, -6, 0.07, 100, 1e-3, -2.5, 4, 0.75, 12, -40, 1e30]


class Declarations:
    """The types and layouts that a random spec has declared, and a maker of more."""

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.lines: list[str] = []
        self.bits = {name: type.bits for name, type in TYPES.items()}

    def type(self) -> str:
        match self.choices.of("usual", "usual", "usual", "built in", "built in", "float", "float", "table"):
            case "usual":
                return self.choices.of(*_USUAL)
            case "built in":
                return self.choices.of(*TYPES)
            case "float":
                return self._float()
        return self._table()

    def mode(self, type: str) -> str:
        """A rounding mode for a type, or an empty string for the default."""
        return "" if type.startswith("levels") else self.choices.of(*[""] * 6, *Mode)

    def cast(self, value: str, in_loop: bool) -> str:
        """A value rounded to a type, or its code, or the value that it is the code of."""
        type = self.type()
        mode = self.mode(type)
        rounded = value if not mode or (in_loop and mode is Mode.STOCHASTIC) else f"{value}, {mode}"
        others = (f"code({type}, {rounded})", f"value({type}, {value})") if self.bits[type] <= 16 else ()
        return self.choices.of(*[f"{type}({rounded})"] * 4, *others)

    def layout(self) -> str:
        rows, cols = self._factors("R", "abc"), self._factors("C", "ijk")
        order = self.choices.shuffled([factor[0] for factor in (*rows, *cols)])
        places = " ".join(f"-{axis}" if self.choices.one_in(8) else axis for axis in order)
        name = f"order{len(self.lines)}"
        self.lines.append(f"layout {name} = ({' '.join(rows)}) ({' '.join(cols)}) -> {places}")
        return name

    def _factors(self, rest: str, names: str) -> list[str]:
        count = self.choices.of(0, 1, 1, 2, 3)
        sizes = [self.choices.of(2, 2, 4, 4, 8, 3, 1, *(16, 32) * (count < 3)) for _ in range(count)]
        factors = [f"{name}:{size}" for name, size in zip(names, sizes, strict=False)]
        factors.insert(self.choices.of(*[0] * 6, count), rest)
        return factors

    def _float(self) -> str:
        exp, man = self.choices.of(2, 3, 4, 5, 1, 6, 7, 8), self.choices.of(1, 2, 3, 0, 4, 5, 7)
        specials = Specials.IEEE if exp == 8 else self.choices.of(*Specials)
        bias = 2 ** (exp - 1) - 1 + self.choices.of(0, 0, 0, 1, 4, 12, *(-2, 120) * (exp < 5))
        signed = not self.choices.one_in(5)
        settings = f"exp = {exp}, man = {man}, bias = {bias}, specials = {specials}"
        return self._declare(
            "real", f"float({settings}{'' if signed else ', signed = false'})", signed + exp + man
        )

    def _table(self) -> str:
        entries = self.choices.shuffled(_ENTRIES)[: self.choices.of(2, 3, 4, 7, 16, 17)]
        entries = sorted(entries) if self.choices.one_in(2) else entries
        return self._declare(
            "levels", f"table({', '.join(map(str, entries))})", (len(entries) - 1).bit_length()
        )

    def _declare(self, stem: str, text: str, bits: int) -> str:
        name = f"{stem}{len(self.lines)}"
        self.lines.append(f"type {name} = {text}")
        self.bits[name] = bits
        return name
