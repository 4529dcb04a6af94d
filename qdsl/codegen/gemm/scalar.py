"""The GEMM without tensor cores, for float32 and for formats that tiles cannot take. It is slow."""

from dataclasses import replace

from qdsl.codegen import heuristics, ir
from qdsl.codegen.builder import Builder, KernelBody, Unit
from qdsl.codegen.coordinates import Coordinates
from qdsl.codegen.expressions import across_32_lanes, read_code, spell
from qdsl.codegen.general import TEAM, THREADS, compute, in_launch
from qdsl.codegen.index import Index, index, symbol
from qdsl.codegen.nodes import Read
from qdsl.codegen.text import Text, call
from qdsl.codegen.variant import activations
from qdsl.model.calls import OFFSETS, VECTOR_BYTES
from qdsl.model.graph import Decode, Reduction
from qdsl.model.grids import COLS, COLUMN, ceil_div, round_up
from qdsl.model.jobs import BIAS, Job, Product
from qdsl.model.numbers import Mode

_ROW, _TOKEN, _MATRIX = symbol("row"), symbol("token"), symbol("matrix")


def scalar_gemm(job: Job, unit: Unit) -> KernelBody:
    """A kernel in which 32 threads share each row of the weights."""
    builder, (codes,), product, x = Builder(unit), job.roots, job.product, activations(job)
    assert product and x.type
    chunk, place = heuristics.SCALAR_GEMM_TOKENS, Coordinates.of_cell(codes.grid, (_ROW, symbol("col")))
    (height, width), token = x.grid.shape(*builder.live), ir.let("u64", "token", "first + i")
    tokens = unit.buffers.tokens()
    builder.sizes.append(tokens)
    nbytes, out = product.out.bits // 8, unit.buffers.shared_by_all("out")
    address = f"{builder.pointer(out, written=True)} + {(_TOKEN * height + _ROW) * nbytes}"
    store, leads = (
        ir.Store(ir.Space.GLOBAL, address, "&word", nbytes, nbytes),
        ["member == 0", f"row < {height}"],
    )

    builder.emit(ir.Define("u64", {"row": f"({in_launch(THREADS)}) / {TEAM}", "member": f"thread % {TEAM}"}))
    if product.grouped:
        offsets = builder.pointer(unit.buffers.shared_by_all(OFFSETS))
        before, end = (call("read_offset", offsets, number, tokens) for number in ("matrix - 1", _MATRIX))
        in_no_group = ir.For("u64", "token", "end", [f"token < {tokens}"], body=store)
        builder.emit(ir.Define("u64", {"begin": f"matrix ? {before} : 0", "end": end}))
        builder.emit(ir.If(["matrix + 1 == matrices", *leads], [ir.let("u32", "word", 0), in_no_group]))
    else:
        builder.emit(ir.Define("u64", {"begin": 0, "end": tokens}))
    with builder.inside(ir.For("u64", "first", "begin", ["first < end"], chunk)):
        builder.emit(ir.DefineArray("float", "sums", (chunk,), zeroed=True))
        with builder.inside(ir.For("u64", "col", "member", [f"col < {width}", f"row < {height}"], TEAM)):
            weight = compute(builder, Decode(codes.grid, (codes,), x.type, label="weight"), place)
            step = ir.Assign("sums[i]", call("fused", weight, _activation(builder, job, place), "sums[i]"))
            with builder.inside(ir.unrolled(chunk)):
                builder.emit(token, ir.If(["token < end"], step))
        with builder.inside(ir.unrolled(chunk)):
            bias = read_bias(builder, product, _ROW + (_MATRIX * height if product.grouped else 0))
            word = call(
                builder.codecs.encoder(product.out, Mode.EVEN), f"result + {bias}" if bias else "result"
            )
            builder.emit(token, ir.let("float", "result", across_32_lanes(Reduction.SUM, "sums[i]")))
            builder.emit(ir.If([*leads, "token < end"], [ir.let("u32", "word", word), store]))

    summary = f"out: {TEAM} threads for each row of the weights"
    return builder.finish("out", summary, THREADS, ceil_div(height * TEAM, THREADS))


def read_bias(builder: Builder, product: Product, number: Index) -> Text | None:
    """An entry of the bias, if there is one."""
    if not product.bias:
        return None
    bias, bits = builder.unit.buffers.shared_by_all(BIAS), product.bias.bits
    code = read_code(builder.pointer(bias), bits, 8 * bias.alignment, number * bits)
    return call(builder.codecs.decoder(product.bias), code)


def _activation(builder: Builder, job: Job, place: Coordinates) -> Text:
    """The activation of `token`, in the column of a weight."""
    x = activations(job)
    assert x.type
    whole, grid = builder.unit.buffers.input(x), x.grid.per(COLUMN)
    dense = builder.unit.buffers.dense_values
    dense |= {name: round_up(dense[name], 8 * VECTOR_BYTES // x.type.bits) for name in whole.buffer.strides}
    down, across = sorted(whole.digits, key=lambda digit: digit.axis)
    extent = index(1), whole.extent[COLS]
    read = Read(
        grid, (), replace(whole, grid=grid, digits=(across,), extent=extent, start=_TOKEN * down.stride)
    )
    return call(builder.codecs.decoder(x.type), spell(read, [], place, builder))
