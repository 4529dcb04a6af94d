"""The tensor-core GEMM for one format: the skeleton's settings, the format's functions and the launch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from qdsl.codegen import heuristics, ir
from qdsl.codegen.addressing import KernelBuffer
from qdsl.codegen.builder import Builder, KernelBody, Maps, Pipeline, Unit
from qdsl.codegen.codecs import group_size
from qdsl.codegen.gemm import producer
from qdsl.codegen.gemm.configs import Tiling
from qdsl.codegen.gemm.consumer import Consumer
from qdsl.codegen.gemm.costs import MOST_COUNTED, Cut, Model, plain_cut
from qdsl.codegen.gemm.scalar import read_bias
from qdsl.codegen.gemm.staging import DEPTH, STAGE
from qdsl.codegen.index import Index, index, lesser, symbol
from qdsl.codegen.layout import Order
from qdsl.codegen.program import Multiplication
from qdsl.codegen.text import address, call, literal
from qdsl.codegen.tiled.cursor import Cursor, Tile
from qdsl.codegen.variant import activations
from qdsl.model.calls import OFFSETS, SCRATCH, VECTOR_BYTES, Call
from qdsl.model.grids import COLS, ROWS, WHOLE, Block, ceil_div, round_up
from qdsl.model.jobs import X_SCALES, Job
from qdsl.model.numbers import TYPES, Integer, Mode, Number
from qdsl.model.symbols import part_of

_PLACE = "const Gemm::Place&", "place"
_LANE_ROWS = 8  # the most neighbouring rows that a lane has sums for


class _Builder(Builder):
    """A builder whose pointers stay at the first matrix, since a thread block meets many."""

    def pointer(self, buffer: KernelBuffer, written: bool = False) -> str:
        return address(super().pointer(buffer, written), buffer.advance)


def kernel(
    job: Job, unit: Unit, tiling: Tiling, cut_of: Callable[[Call], Cut], has_low_tiles: bool
) -> KernelBody:
    """The kernel. `cut_of` tells how it is launched for a call."""
    return _Kernel(job, unit, tiling, cut_of).finish(has_low_tiles)


class _Kernel:
    def __init__(self, job: Job, unit: Unit, tiling: Tiling, cut_of: Callable[[Call], Cut]) -> None:
        assert job.product
        self._product, self._tiling, self._config = job.product, tiling, tiling.config
        self._builder, self._buffers, self._cut_of = _Builder(unit), unit.buffers, cut_of
        self._x = activations(job)
        self._shape = self._x.grid.shape(*self._builder.live)
        self._tokens = self._buffers.tokens()
        self._plain_cut = plain_cut(Model.of(tiling, job.product.block), self._shape[COLS])

    def finish(self, has_low_tiles: bool) -> KernelBody:
        builder, config, tiling = self._builder, self._config, self._tiling
        builder.emit(ir.let("u32", "thread", call("thread_index")), ir.BlankLine())
        pointers: list[ir.Statement] = []
        with self._function("runs", ("const auto&", "copy"), before=pointers) as cursor:
            maps = producer.emit_runs(builder, tiling, cursor, pointers)
        with self._function("scatter", ("u8*", STAGE), ("u32", "thread")) as cursor:
            by_lanes = producer.emit_copies(builder, tiling, cursor)
        with self._function(
            "hand_over", ("u8*", STAGE), ("u32", "thread"), ("const auto&", "claim")
        ) as cursor:
            producer.emit_scales(builder, tiling, cursor, self._x.grid)
        consumer = Consumer(builder, tiling)
        parameters = ("const u8*", STAGE), ("bool", "is_usual"), ("const auto&", "take")
        with builder.inside(ir.Lambda("decoder", [])):
            with self._function("decode", *parameters, before=consumer.constants) as cursor:
                consumer.emit(cursor)
            builder.emit(ir.Return("decode"))
        builder.emit(ir.BlankLine())
        self._emit_epilogue()
        maps = {**self._emit_problem(), **maps}
        builder.emit(
            ir.Evaluate(
                call("Gemm::run", "problem", "runs", "scatter", "hand_over", "decoder", "bias", "pack")
            )
        )

        threads = (config.warps + config.producers) * builder.target.wave
        summary = (
            f"out: tiles of {config.tokens} tokens by {config.rows} rows, through {config.stages} stages"
        )
        settings, decoding = self._settings(threads, by_lanes), tiling.decoding
        is_subnormal = decoding.operand.bits == 8 and bool(decoding.sum_shift)
        made = Multiplication(
            config.tokens,
            decoding.operand,
            bool(decoding.period),
            is_subnormal,
            decoding.is_slow,
            has_low_tiles,
        )
        tiles = (self._tokens // config.tokens + 1) * ceil_div(self._shape[ROWS], config.rows)
        limit = f"{tiles} < {MOST_COUNTED} && {self._shape[COLS]} < {MOST_COUNTED // 8}"
        pipeline = Pipeline(settings, self._of_cut("shared_bytes"), maps, made, limit)
        body = builder.finish("out", summary, threads, self._of_cut("blocks"))
        return replace(body, resident=config.resident, pipeline=pipeline)

    @contextmanager
    def _function(
        self, name: str, *parameters: tuple[str, str], before: Sequence[ir.Statement] = ()
    ) -> Iterator[Cursor]:
        """Emits a function of a stage's place, and gives a cursor there. `before` may grow meanwhile."""
        rows, builder = self._config.rows, self._builder
        corner = symbol("tile_row", rows), symbol("tile_col", DEPTH)
        tile = Tile(Block(rows, DEPTH), self._tiling.producer, skipped=Order())
        bounds = round_up(self._shape[ROWS], rows), round_up(self._shape[COLS], DEPTH)
        place = {"matrix": "place.matrix", "tile_row": "place.row", "tile_col": f"place.chunk * {DEPTH}"}
        with builder.inside(ir.Lambda(name, (_PLACE, *parameters)), before):
            builder.emit(ir.Define("u64", place))
            yield Cursor(tile, corner, bounds, tile.fragment, corner)
        builder.emit(ir.BlankLine())

    def _emit_epilogue(self) -> None:
        builder, out = self._builder, self._product.out
        with builder.inside(ir.Lambda("bias", [("u64", "n")])):
            builder.emit(ir.Return(read_bias(builder, self._product, symbol("n")) or "-0.0f"))
        with builder.inside(ir.Lambda("pack", [("const float*", "v")])):
            packer = builder.codecs.packer(out, Mode.EVEN)
            codes = (
                f"{builder.codecs.encoder(out, Mode.EVEN)}(v[{i}]){' << 16' * i}"
                for i in range(group_size(out))
            )
            builder.emit(ir.Return(call(packer, "v") if packer else " | ".join(codes)))

    def _emit_problem(self) -> Maps:
        """Emits the skeleton's Problem, and returns the map of the activations if it takes one."""
        builder, buffers, product, config = self._builder, self._buffers, self._product, self._config
        assert self._x.type
        tokens, x_bytes = self._tokens, self._x.type.bits // 8
        stride = self._size(
            "x_stride",
            lambda call: DEPTH if product.column_groups else call.strides["x"].row * x_bytes,
            round_up(self._shape[COLS] * x_bytes, VECTOR_BYTES),
        )
        height = self._of_tokens(
            "height", lesser(tokens, config.tokens) if product.grouped else _evened(tokens, config.tokens)
        )
        numbers = {"m": tokens, "x_stride": stride, "splits": self._of_cut("splits")}
        numbers |= {"split_cost": self._of_cut("split_cost"), "height": height}
        numbers |= {"segment": self._of_cut("segment")} if config.segmented else {}
        pointers = {"out": builder.pointer(buffers.shared_by_all("out"), written=True)}
        slots = self._of_cut("slots")
        scratch = {
            "counters": slots * config.warps * 8,
            "partials": slots * (config.rows * config.tokens * 4),
        }
        for name, nbytes in scratch.items():
            buffer = KernelBuffer(
                SCRATCH, builder.fresh(f"{name}_ptr"), VECTOR_BYTES, index(0), (), buffers.reserve(nbytes)
            )
            pointers[name] = builder.pointer(buffer, written=True)
        if product.column_groups:
            numbers["experts"] = buffers.size("groups", lambda call: call.column_groups)
        if product.grouped or product.column_groups:
            pointers["offsets"] = builder.pointer(buffers.shared_by_all(OFFSETS))
        if product.codes:
            pointers["x_scales"] = builder.pointer(buffers.shared_by_all(X_SCALES))
            numbers["token_stride"] = buffers.size("token_stride", lambda call: call.strides[X_SCALES].row)
            numbers["block_stride"] = buffers.size("block_stride", lambda call: call.strides[X_SCALES].col)
        has_map = builder.target.warpgroups
        pointers |= {"x_map": "&x_map"} if has_map else {"x": builder.pointer(buffers.shared_by_all("x"))}
        builder.sizes += numbers.values()
        shape = {
            "n": self._shape[ROWS],
            "k": self._shape[COLS],
            "experts": "matrices" if product.grouped else 1,
        }
        builder.emit(ir.BlankLine(), ir.variable("Gemm::Problem", "problem", "{}"))
        fields = [ir.Assign(f"problem.{name}", value) for name, value in (pointers | shape | numbers).items()]
        builder.emit(*(ir.Together(fields[first : first + 3]) for first in range(0, len(fields), 3)))
        x_rows = tokens * (self._shape[COLS] // DEPTH) if product.column_groups else tokens
        return {"x_map": ("x", [stride, x_rows, index(128), height])} if has_map else {}

    def _size(self, name: str, find: Callable[[Call], int], in_c: Index | int) -> Index:
        size = self._buffers.size(name, find)
        self._buffers.dense_values[str(size)] = index(in_c)
        return size

    def _of_tokens(self, name: str, value: Index) -> Index:
        """A parameter that the host computes from the tokens."""
        name_of_tokens = str(self._tokens)
        return self._size(name, lambda call: value.evaluate({name_of_tokens: call.tokens}), value)

    def _of_cut(self, field: str) -> Index:
        find = partial(_part_of_cut, self._cut_of, Cut._fields.index(field))
        return self._size(field, find, self._plain_cut[field])

    def _settings(self, threads: int, by_lanes: bool) -> dict[str, object]:
        config, decoding, product, target = (
            self._config,
            self._tiling.decoding,
            self._product,
            self._builder.target,
        )
        assert self._x.type
        settings = {
            "TOKENS": config.tokens,
            "WARPS": config.warps,
            "STRIPS": config.strips,
            "THREADS": threads,
            "STAGES": config.stages,
            "TMA": target.warpgroups,
            "WARPGROUPS": config.in_warpgroups,
            "CONSUMER_REGISTERS": config.consumer_registers,
            "W_TYPE": _instruction_name(decoding.operand),
            "X_TYPE": _instruction_name(self._x.type),
            "X_BYTES": self._x.type.bits // 8,
            "INTEGER_SUMS": isinstance(self._x.type, Integer),
            "BATCH": config.batch,
            "WEIGHT_BYTES": self._tiling.weight_bytes,
            "COPIES_BY_LANES": by_lanes or not target.warpgroups,
            "PERIOD": decoding.period,
            "PERIOD_FACTOR": literal(2.0**decoding.period_shift),
            "SUM_FACTOR": literal(2.0 ** (decoding.sum_shift - decoding.period_shift)),
            "ROW_SCALES": decoding.rows_of_a_scale < _LANE_ROWS,
            "SCALES_MERGED": self._tiling.merged_scales(product.block),
            "TAKES_TURNS": bool(decoding.period)
            and config.in_warpgroups
            and config.warps == 8
            and config.tokens >= heuristics.FEWEST_TOKENS_IN_TURNS,
            "X_BLOCK": product.block if product.block < WHOLE else 0,
            "TOKEN_SCALES": bool(product.codes) and product.block == WHOLE,
            "MARKS": bool(decoding.check),
            "GROUPED": product.grouped,
            "COLUMN_GROUPS": product.column_groups,
            "SEGMENTED": config.segmented,
            "KEEPS_TOTAL": config.keeps_total,
            "RAGGED_K": self._shape[COLS].multiple % DEPTH != 0,
            "ODD_N": self._shape[ROWS].multiple % 2 != 0,
            "OUT_BYTES": product.out.bits // 8,
        }
        return {name: int(value) if isinstance(value, bool) else value for name, value in settings.items()}


def _part_of_cut(cut_of: Callable[[Call], Cut], number: int, call: Call) -> Any:
    return part_of(cut_of(call), number)


def _evened(tokens: Index, most: int) -> Index:
    """The height of tiles that share out the tokens evenly."""
    tiles = ceil_div(tokens, most)
    return (tokens - 1) // tiles + 1


def _instruction_name(type: Number) -> str:
    return "s8" if isinstance(type, Integer) else next(name for name, known in TYPES.items() if known == type)
