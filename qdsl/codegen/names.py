"""C identifiers for a spec's names."""

import re
from functools import cache

from qdsl.codegen.templates import header_texts

_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class
compl concept const consteval constexpr constinit const_cast continue co_await co_return co_yield decltype
default delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline
int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast struct switch
template this thread_local throw true try typedef typeid typename typeof union unsigned using virtual void
volatile wchar_t while xor xor_eq linux unix main
"""

# The variables that kernels declare under fixed names.
_OURS = """
rows cols all_rows row col tile_row tile_col thread workgroup matrix matrices i n seed seed_ptr counts offsets
groups group next end word code filled rest inside digit cell cell_row cell_col member count share tree result
begin first token sums partial wave place stage strip batch turn marks copy take is_usual
problem runs scatter hand_over claim decoder decode bias pack v x_map own_slot
"""


@cache
def _reserved() -> frozenset[str]:
    declaration = r"(?:DEVICE \w+|using|struct|NARROW\(|WIDEN\(|EXTREME\() ?(\w+)"
    declared = re.findall(
        declaration, "\n".join(text for text in header_texts().values() if "namespace" not in text)
    )
    return frozenset([*_KEYWORDS.split(), *_OURS.split(), *declared])


def identifier(name: str) -> str:
    """A name as a C identifier that is no compiler's macro, as `__x` and `NULL` could be."""
    words = re.findall("[A-Za-z0-9]+", name) or ["value"]
    text = "_".join(words)
    return text if text[0].islower() and not text.startswith(("cuda", "hip")) else f"the_{text}"


class Names:
    """Hands out each identifier once. Scopes inside the same one may repeat each other's."""

    def __init__(self, outer: "Names | None" = None) -> None:
        self._own: set[str] = set() if outer else set(_reserved())
        self._inner: set[str] = set()
        self._repeats: dict[str, int] = {}
        self._outer = outer

    def fresh(self, name: str) -> str:
        stem = text = identifier(name)
        while text in self._own or text in (self._outer._own if self._outer else self._inner):
            self._repeats[stem] = self._repeats.get(stem, 1) + 1
            text = f"{stem}{self._repeats[stem]}"
        self._own.add(text)
        if self._outer:
            self._outer._inner.add(text)
        return text
