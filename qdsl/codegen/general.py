"""The general path: a thread for each stored code or byte, and a launch for each reduction."""

from qdsl.codegen.expressions import Text, bit_slice, spell
from qdsl.codegen.index import greater, index, symbol
from qdsl.codegen.nodes import Write, c_type, name_of, operands
from qdsl.codegen.places import Place
from qdsl.codegen.products import ROW, Multiplication
from qdsl.codegen.rewrites import ORDERED
from qdsl.codegen.scope import Body, Scope, Unit
from qdsl.codegen.templates import render
from qdsl.model.graph import Broadcast, Constant, Decode, Node, Reduce, Transpose, walk
from qdsl.model.grids import ROWS, TENSOR, ceil_div
from qdsl.model.jobs import Job

THREADS = 256
CELL = symbol("cell_row"), symbol("cell_col")


def scatter(write: Write, unit: Unit) -> Body:
    """Each thread finds the cells that its bytes hold, by undoing the layout."""
    scope, at = Scope(unit), write.at
    tensor = unit.memory.tensors[at.buffer]
    sizes = tensor.plane_bytes(*unit.variant.room)
    step = 1 if at.bits % 8 else at.bits // 8
    units = sizes[at.plane] // step
    down, across = tensor.grid.shape(*unit.variant.room) if tensor.record else (index(1), index(1))
    place, n = Place.of_cell(at.grid, CELL), symbol("n")
    values, codes = _values(write.codes, place, scope)
    text = render(
        "scatter.j2",
        write=write,
        threads=THREADS,
        count=units * down * across,
        step=step,
        first_byte=n // units * sum(sizes, index(0)) + n % units * step if tensor.record else n * step,
        pointer=f"{scope.pointer(at.buffer, written=True)} + {index(at.start) // 8}".removesuffix(" + 0"),
        live=at.grid.shape(*scope.live),
        values=values,
        code=bit_slice(codes, write.low, at.bits, write.width),
    )
    summary = f"{write.name}: a thread for each {'byte' if at.bits % 8 else 'code'}"
    return Body(write.name, summary, scope, THREADS, ceil_div(units * down * across, THREADS), text)


def fold(write: Write, unit: Unit) -> Body:
    """A team of threads reduces each block."""
    scope, at, node = Scope(unit), write.at, write.codes.args[0]
    assert isinstance(node, Reduce)
    source = node.args[0]
    cells = source.grid.cells(node.grid.block)
    team = 1 if cells.rows * cells.cols <= 32 else 1024 if node.grid.block == TENSOR else 32
    threads, (down, across) = max(team, THREADS), at.extent
    (top, left), (height, width) = Place.of_cell(at.grid, CELL).window(
        source.grid, node.grid.block, scope.live
    )
    n = symbol("n")
    cell = (top, left + n) if height == 1 else (top + n // width, left + n % width)
    values, value = _values(source, Place.of_cell(source.grid, cell), scope)
    text = render(
        "fold.j2",
        write=write,
        kind=node.kind.name,
        ordered=node.kind in ORDERED,
        team=team,
        threads=threads,
        across=greater(across, 1),
        cells=down * across,
        live=at.grid.shape(*scope.live),
        count=height * width,
        values=values,
        value=value,
        address=f"{scope.pointer(at.buffer, written=True)} + {at.offset(CELL) // 8}".removesuffix(" + 0"),
    )
    summary = f"{write.name}: {node.kind} per {node.grid.block}, by teams of {team}"
    return Body(write.name, summary, scope, threads, ceil_div(down * across * team, threads), text)


def dot(job: Job, unit: Unit) -> Body:
    """A product in which 32 threads share each row of the weights."""
    scope, (codes,), chunk = Scope(unit), job.roots, 8
    product, place = Multiplication(job, scope), Place.of_cell(codes.grid, (ROW, symbol("col")))
    values, weight = _values(Decode(codes.grid, (codes,), product.type, label="weight"), place, scope)
    x = product.activation(symbol("token"))
    text = render(
        "dot.j2",
        product=product,
        threads=THREADS,
        chunk=chunk,
        values=values,
        weight=weight,
        activation=spell(x, [spell(x.args[0], [], place, scope)], place, scope),
    )
    workgroups = ceil_div(product.shape[ROWS] * 32, THREADS)
    return Body("out", "out: 32 threads for each row of the weights", scope, THREADS, workgroups, text)


def _values(root: Node, place: Place, scope: Scope) -> tuple[list[tuple[str, str, Text]], Text]:
    """Definitions (type, name, value) of all that a node needs at one place, and the node's value."""
    definitions: list[tuple[str, str, Text]] = []
    known: dict[Node, Text] = {}
    for node in walk([root], operands):
        known[node] = spell(node, [known[arg] for arg in operands(node)], place, scope)
        if not isinstance(node, Constant | Broadcast | Transpose):
            name = scope.names.fresh(name_of(node))
            definitions.append((c_type(node), name, known[node]))
            known[node] = Text(name)
    return definitions, known[root]
