"""Types, layouts and constant arrays: the declarations that mean the same wherever they are used."""

from dataclasses import replace
from math import isfinite, prod

from qdsl.lang import limits, syntax
from qdsl.lang.diagnostics import Problem, Span, listing, suggest
from qdsl.lang.values import Operand, integer, to_float32
from qdsl.model.layouts import Alternative, Axis, Layout
from qdsl.model.numbers import F32, Float, Number, Specials, Table
from qdsl.model.storage import Array

_RANGES = {"exp": (1, 8), "man": (0, 15), "bias": (-256, 256)}
_CHOICES = {"specials": tuple(Specials), "signed": ("true", "false")}


def float_type(declared: syntax.FloatType) -> Float:
    numbers: dict[str, int] = {}
    words: dict[str, str] = {}
    for key, value in declared.settings:
        if key.text in numbers | words:
            raise Problem(key, f"'{key.text}' is set twice", "remove one")
        if key.text in _RANGES:
            numbers[key.text] = _number_setting(key, value)
        else:
            words[key.text] = _word_setting(key, value)
    if not {"exp", "man"} <= numbers.keys():
        raise Problem(declared.at, "a float needs 'exp' and 'man'", "as in float(exp = 4, man = 3)")
    bias = numbers.get("bias", (1 << numbers["exp"] - 1) - 1)
    specials, signed = Specials(words.get("specials", "none")), words.get("signed") != "false"
    type = Float(declared.at.text, numbers["exp"], numbers["man"], bias, specials, signed)
    _check_float(declared.at, type)
    return type


def _number_setting(key: Span, value: syntax.Literal | Span) -> int:
    if isinstance(value, Span):
        raise Problem(value, f"'{key.text}' cannot be '{value.text}'", "write a whole number")
    return integer(value.at, value.value, f"'{key.text}'", *_RANGES[key.text])


def _word_setting(key: Span, value: syntax.Literal | Span) -> str:
    if key.text not in _CHOICES:
        keys = [*_RANGES, *_CHOICES]
        raise Problem(key, f"a float has no '{key.text}'", suggest(key.text, keys, f"it has {listing(keys)}"))
    at = value if isinstance(value, Span) else value.at
    if at.text not in _CHOICES[key.text]:
        raise Problem(at, f"'{key.text}' cannot be '{at.text}'", f"write {listing(_CHOICES[key.text], 'or')}")
    return at.text


def _check_float(at: Span, type: Float) -> None:
    if type.bits > 16:
        raise Problem(at, f"'{type}' has {type.bits} bits", "a float has at most 16")
    if type.specials is Specials.FNUZ and not type.signed:
        raise Problem(at, f"'{type}' has no sign, so no code for its NaN", "use specials = fn")
    if type.specials is Specials.IEEE and not type.man:
        raise Problem(at, f"'{type}' has no mantissa to tell NaN from Inf", "use specials = fn")
    if not type.largest_code:
        raise Problem(at, f"'{type}' has no finite value but zero", "give it another bit")
    if type.largest > F32.largest or type.smallest < F32.smallest:
        hint = f"they run from {type.smallest:.3g} to {type.largest:.3g}; change 'bias' or 'exp'"
        raise Problem(at, f"the values of '{type}' do not fit float32", hint)


def table_type(declared: syntax.TableType) -> Table:
    if not 2 <= len(declared.values) <= 256:
        raise Problem(declared.at, "a table has 2 to 256 values", f"this one has {len(declared.values)}")
    values: list[float] = []
    for literal in declared.values:
        value = to_float32(literal.value)
        if not isfinite(value):
            raise Problem(literal.at, "this value does not fit float32", "a table's values are finite")
        if value in values:
            raise Problem(literal.at, f"the table already has {value:g}", "its values must differ as float32")
        values.append(value)
    return Table(declared.at.text, tuple(values))


def constant_array(declared: syntax.ConstantArray) -> Array:
    values = tuple(to_float32(literal.value) for literal in declared.values)
    return Array(declared.at.text, F32, (len(values),), values)


def layout(declared: syntax.Layout, word: Number | None) -> Layout:
    axes = _placed_axes(declared, declared.dimensions)
    if declared.reshaped:
        _placed_axes(declared, declared.reshaped)
    _check_view(declared, word)
    rows, cols = (tuple(axes[at.text] for at, _ in split) for split in declared.splits)
    dimensions, reshaped = (
        tuple(tuple(axes[at.text] for _, at in dimension) for dimension in side)
        for side in (declared.dimensions, declared.reshaped)
    )
    transposed = bool(declared.transposed)
    return Layout(declared.at.text, (rows, cols), dimensions, word, transposed, reshaped=reshaped)


def with_alternative(own: Layout, declared: syntax.Alternative, operand: Operand) -> Layout:
    other, open_axes = operand.layout(), [axis.name for axis in own.open_axes]
    if declared.axis.text not in open_axes:
        message = f"'{declared.axis.text}' is not an axis that takes the rest"
        raise Problem(declared.axis, message, f"those are {listing(open_axes)}")
    if own.tile_order is None or (other.tile, other.tile_order) != (own.tile, own.tile_order):
        hint = "both need tiles of one shape, and to start their order with the same two axes without a size"
        raise Problem(operand.at, f"'{other}' must differ from '{own}' only inside a tile", hint)
    size = integer(declared.size.at, declared.size.value, "a number of tiles", 0, limits.LAYOUT_TILE)
    axis = open_axes.index(declared.axis.text)
    return replace(own, alternative=Alternative(other, axis, declared.sign.text, size))


def _placed_axes(declared: syntax.Layout, dimensions: syntax.Dimensions) -> dict[str, Axis]:
    sizes = _axis_sizes(declared)
    axes: dict[str, Axis] = {}
    for minus, at in (place for dimension in dimensions for place in dimension):
        if at.text not in sizes:
            raise Problem(at, f"'{at.text}' is not an axis", f"the axes are {listing(sizes)}")
        if at.text in axes:
            raise Problem(at, f"the axis '{at.text}' is placed twice", "each comes once after '->'")
        axes[at.text] = Axis(at.text, sizes[at.text], backwards=bool(minus))
    for at, _ in (factor for split in declared.splits for factor in split):
        if at.text not in axes:
            raise Problem(at, f"the axis '{at.text}' is not placed", "each comes once after '->'")
    return axes


def _axis_sizes(declared: syntax.Layout) -> dict[str, int | None]:
    if sum(map(len, declared.splits)) > limits.LAYOUT_AXES:
        raise Problem(declared.at, "this layout has too many axes", f"the limit is {limits.LAYOUT_AXES}")
    sizes: dict[str, int | None] = {}
    for split, what in zip(declared.splits, ("rows", "columns"), strict=True):
        if sum(size is None for _, size in split) != 1:
            hint = "it takes the rest, like R in (R r:16)"
            raise Problem(split[0][0], f"the {what} need exactly one axis without a size", hint)
        for at, size in split:
            if at.text in sizes:
                raise Problem(at, f"there is already an axis '{at.text}'", "give this one another name")
            sizes[at.text] = integer(size.at, size.value, "a size", 1, limits.LAYOUT_TILE) if size else None
    if prod(size or 1 for size in sizes.values()) > limits.LAYOUT_TILE:
        raise Problem(
            declared.at, "this layout's tile is too large", f"the limit is {limits.LAYOUT_TILE} codes"
        )
    return sizes


def _check_view(declared: syntax.Layout, word: Number | None) -> None:
    if declared.transposed and declared.reshaped:
        raise Problem(declared.transposed, "a reshaped tensor cannot be transposed", "drop the second '->'")
    if declared.transposed and len(declared.dimensions) != 2:
        message = f"'transposed' needs two dimensions, and there are {len(declared.dimensions)}"
        raise Problem(declared.transposed, message, "group the axes with parentheses, as in C (R r)")
    if declared.word and word and word.bits not in (8, 16, 32):
        raise Problem(declared.word.at, f"'{word}' cannot be a word", "use a type of 8, 16 or 32 bits")
