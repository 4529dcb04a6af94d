"""Arithmetic on two 16-bit floats at a time, where that gives the bits of the language's float32."""

from qdsl.codegen.builder import Builder
from qdsl.codegen.layout import Fragment, LinearLayout, Order
from qdsl.codegen.nodes import Round, name_of
from qdsl.codegen.text import PRODUCT, Text, call
from qdsl.codegen.tiled.fast_dequant import natively
from qdsl.codegen.values import Value, Words, arrange, pack, run_of
from qdsl.model.graph import Apply, Decode, Encode, Node, Op, Resize
from qdsl.model.numbers import BF16, F16, Mode, Number

# Float32 has over twice the digits of either type, so rounding these twice is as good as rounding them once.
_FUNCTIONS = {Op.ADD: "add_halves", Op.SUBTRACT: "subtract_halves", Op.MULTIPLY: "multiply_halves"}


def type_of(node: Node) -> Number | None:
    """The 16-bit float type that the node's values come from, if any."""
    node = node.args[0] if isinstance(node, Resize) else node
    return node.type if isinstance(node, Decode | Round) and node.type in (BF16, F16) else None


def is_operation(node: Node, builder: Builder, fragment: Fragment) -> bool:
    """Whether the node rounds a sum or a product of 16-bit floats to their type, in pairs of neighbours."""
    match node:
        case (
            Encode(mode=Mode.EVEN, args=(Apply() as exact,)) | Round(mode=Mode.EVEN, args=(Apply() as exact,))
        ):
            alike = all(type_of(arg) == node.type for arg in exact.args) and exact.grid == node.grid
            has_pairs = builder.codecs.has_halves and fragment.registers_for(node.grid).size > 1
            return exact.op in _FUNCTIONS and alike and has_pairs
    return False


def operate(builder: Builder, fragment: Fragment, node: Encode | Round, *operands: Words | Value) -> Words:
    """The codes of such a node, from the words that hold an operand's codes, or else from its values."""
    exact, order = node.args[0], Order(fragment.registers_for(node.grid).bits)
    assert isinstance(exact, Apply)
    a, b = (_pairs(builder, node.type, operand, order) for operand in operands)
    words = Words(builder.fresh(f"{name_of(node)}_pairs"), 16, order, len(order.bits))
    pack(builder, words, lambda _: call(f"{_FUNCTIONS[exact.op]}<{flag(node.type)}>", a, b), group_bits=1)
    return words


def scaled(builder: Builder, fragment: Fragment, values: Value, pairs: Words | None, factor: Value) -> Value:
    """Values times powers of two. If `pairs` holds them as bf16, the products are rounded to that."""
    order = Order(fragment.among({*values.order.bits, *factor.order.bits}).bits)
    if not (pairs and order.bits and has_pairs(pairs, order) and order.bits[0] not in factor.order.bits):
        return Value(
            order, lambda loop: Text(f"{values.at(loop).within(PRODUCT)} * {factor.at(loop)}", PRODUCT)
        )
    loop = order.split(1)[1]
    words = Words(builder.fresh("scaled_pairs"), 16, order, len(order.bits))
    product = call("scale_bf16_pair", pairs.extract(loop, group_bits=1), factor.at(loop))
    pack(builder, words, lambda _: product, group_bits=1)
    products = natively(builder, "scaled", BF16, words)
    assert products
    return products


def unrounded(node: Node) -> Node:
    """What gives a node's 16-bit codes when it is packed: the node, or better what it is the rounding of."""
    match node:
        case Round(args=(source,)) | Decode(args=(Encode(mode=Mode.EVEN, args=(source,)),)):
            return source if source.loops == node.loops and source.grid == node.grid else node
    return node


def flag(type: Number) -> str:
    """The name by which the headers know a type."""
    return f"Half::{type.name.upper()}"


def has_pairs(words: Words, order: LinearLayout) -> bool:
    """Whether each word holds two neighbours of the order, the first in its low half."""
    return words.vector_bits > 0 and words.order.bits[0] == order.bits[0] not in words.order.flipped


def _pairs(builder: Builder, type: Number, operand: Words | Value, order: Order) -> Text:
    """Pair `i` of an operand."""
    loop = order.split(1)[1]
    if isinstance(operand, Words):
        return operand.extract(loop, group_bits=1)
    return call(f"pack_{type}", run_of(arrange(builder, "halves", operand, order), loop, 2))
