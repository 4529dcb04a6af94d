"""The meaning of each node of the graph, for one matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qdsl.emulator import blocks
from qdsl.emulator.arithmetic import OPERATIONS
from qdsl.emulator.arrays import Values, resize
from qdsl.emulator.numbers import decode, encode
from qdsl.emulator.rounding import draw_noise
from qdsl.model import graph
from qdsl.model.calls import ROW_INDEX, SEED
from qdsl.model.graph import Node
from qdsl.model.grids import WHOLE, Grid, Split
from qdsl.model.numbers import Mode


@np.errstate(all="ignore")
def evaluate(nodes: Sequence[Node], rows: int, cols: int, values: Mapping[str, Any]) -> list[Values]:
    """The grid of each node when `x` is `rows` by `cols`. The results may be read-only views.

    `values` has, by name, what the graph reads: inputs that broadcast to their grids, the values of given
    arrays and indexed inputs, the codes of stored fields, the seed, and which rows an index finds.
    """
    order = graph.walk(nodes, graph.outer_args)
    return _Evaluation(rows, cols, values, {}).run(order, _last_uses(order, nodes), nodes)


def _last_uses(order: Sequence[Node], kept: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each node, the arguments that no later one needs."""
    last = {arg: node for node in order for arg in graph.outer_args(node)}
    found: dict[Node, list[Node]] = {node: [] for node in order}
    for arg in last.keys() - set(kept):
        found[last[arg]].append(arg)
    return found


@dataclass(frozen=True)
class _Evaluation:
    """The state of one matrix's evaluation."""

    rows: int
    cols: int
    given: Mapping[str, Any]
    grids: dict[Node, Any]  # of the nodes that are computed and still needed; a loop has a list

    def run(
        self, order: Sequence[Node], last_uses: Mapping[Node, list[Node]], results: Sequence[Node]
    ) -> list[Values]:
        for node in order:
            if isinstance(node, graph.Loop):
                self.grids[node] = self._repeat(node)
            else:
                values, shape = self.compute(node), self.shape(node.grid)
                self.grids[node] = values if values.shape == shape else np.broadcast_to(values, shape)
            for arg in last_uses[node]:
                del self.grids[arg]
        return [self.grids[node] for node in results]

    def _repeat(self, loop: graph.Loop) -> list[Values]:
        body = [node for node in loop.body if not isinstance(node, graph.LoopVariable)]
        last_uses, captured = _last_uses(body, loop.updates), {n: self.grids[n] for n in loop.captured}
        carried = [self.grids[node] for node in loop.initial]
        for turn in range(loop.turns):
            variables = loop.bind(np.full((1, 1), turn, np.float32), carried)
            carried = replace(self, grids=captured | variables).run(body, last_uses, loop.updates)
        return carried

    def shape(self, grid: Grid) -> tuple[int, int]:
        return grid.shape(self.rows, self.cols)

    def on(self, grid: Grid, node: Node) -> Values:
        """A node's values, repeated on a grid that is at least as fine."""
        values: Values = self.grids[node]
        if node.grid.block == grid.block:
            return values
        return blocks.spread(values, grid.cells(node.grid.block), self.shape(grid))

    def compute(self, node: Node) -> Values:
        if not node.args:
            return self._leaf(node)
        grid, source = node.grid, node.args[0]
        match node:
            case graph.Final():
                return np.asarray(self.grids[source][node.place])
            case graph.Reduce():
                fine = graph.finest([node, source])
                return blocks.reduce(node.kind, self.on(fine, source), fine.cells(grid.block))
            case graph.Pick():
                index = self.on(grid, node.args[1])
                return blocks.pick(self.grids[source], source.grid, index, grid, node.block)
            case graph.Part() if isinstance(split := grid.frame.steps[-1], Split):
                return blocks.part(self._elements(source), split, node.index)
            case graph.Slice() if grid.block.cols == WHOLE:
                return self.on(source.grid.per(grid.block), source)
            case graph.Slice():
                columns = self.on(source.grid.per(grid.block), source)[:, grid.frame.range.start :]
                return resize(columns, self.shape(grid))
            case graph.Concat():
                parts = [self.on(part.grid.per(grid.block), part) for part in node.args]
                return resize(np.concatenate(parts, axis=1), self.shape(grid))
            case graph.Resize():
                return resize(self._elements(source), self.shape(grid))
            case graph.Transpose():
                return np.ascontiguousarray(self._elements(source).T)
        return self._on_one_grid(node, [self.on(grid, arg) for arg in node.args])

    def _elements(self, node: Node) -> Values:
        return self.on(Grid(node.grid.frame), node)

    def _leaf(self, node: Node) -> Values:
        match node:
            case graph.Constant():
                return np.array(node.value, np.float32)
            case graph.Extent():
                return np.array(node.grid.frame.shape(self.rows, self.cols)[node.axis], np.float32)
            case graph.Position():
                columns = np.arange(self.shape(node.grid)[1]) * node.grid.block.cols
                return (columns % node.period).astype(np.float32)
            case graph.Count():
                return blocks.count(node.grid.frame.shape(self.rows, self.cols), node.cell, node.grid.block)
            case graph.Input():
                return np.asarray(self.given[node.name], np.float32)
            case graph.HasRow():
                return np.asarray(self.given[ROW_INDEX], np.float32)[:, None]
            case graph.Codes():
                return np.asarray(self.given[node.name])
        raise TypeError(f"the emulator does not know {node}")

    def _on_one_grid(self, node: Node, args: list[Values]) -> Values:
        match node:
            case graph.Apply():
                return OPERATIONS[node.op](*args)
            case graph.Encode(mode=Mode.STOCHASTIC):
                noise = draw_noise(int(self.given[SEED]), node.salt, self.shape(node.grid))
                return encode(node.type, args[0], node.mode, noise)
            case graph.Encode():
                return encode(node.type, args[0], node.mode)
            case graph.Decode():
                return decode(node.type, args[0])
            case graph.Broadcast() | graph.Reinterpret():
                return args[0]
            case graph.Butterfly():
                return blocks.butterfly(args[0], node.stride)
            case graph.Lookup(array=array):
                entries = self.given[array.name] if array.values is None else array.values
                values = np.asarray(entries, np.float32)
                values = values if array.is_input else values.reshape(array.shape)
                return values[tuple(map(blocks.whole_index, args, values.shape))]
        raise TypeError(f"the emulator does not know {node}")
