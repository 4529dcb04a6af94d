"""A plan that was made for other rows launches just what planning anew would."""

import operator
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qdsl
from qdsl.dispatch import plans
from qdsl.model import symbols
from tests.support.devices import StandIn

ROWS = 3, 2, 16, 128, 1, 37, 48, 256, 0, 4099, 4112, 8192, 70_001, 5, 4224

STEPS = st.tuples(
    st.sampled_from([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]),
    st.integers(1, 9) | st.none(),
)
SIGNS = st.sampled_from([operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge])


@settings(max_examples=60)
@given(st.lists(STEPS, max_size=5), SIGNS, st.integers(0, 40), st.booleans())
def test_any_arithmetic_and_comparison_gives_pythons_answer(steps, compare, limit, reflected):
    def answer(rows, lesser=symbols.lesser, greater=symbols.greater):
        value = rows
        for step, n in steps:
            value = {min: lesser, max: greater}.get(step, step)(value, n or rows + 1)
        return [value, compare(limit, value) if reflected else compare(value, limit)]

    def planner(_, x):
        return answer(x.shape[0])

    for rows in (7, *range(40)):
        assert list(plans.run(planner, None, (torch.empty(rows, 2),))) == answer(rows, min, max)


class Listing(StandIn):
    """Notes the source, the grids and the numbers of each call's launches."""

    def prepare(self, program, call, buffers):
        launches = [(each.workgroups, each.args) for each in program.launches(call)]
        return partial(setattr, self, "last", (program.source.text, launches, program.scratch_bytes(call)))


CALLS = {
    "plain": lambda fmt, x, **options: fmt.quantize(x, **options),
    "transposed": lambda fmt, x, **options: fmt.quantize(x.new_empty(x.shape[::-1]).T, **options),
    "dual": lambda fmt, x, **options: fmt.quantize_dual(x, **options)[1],
    "batch": lambda fmt, x, **options: fmt.quantize(x.new_empty(2, *x.shape), batched=True, **options),
    "groups": lambda fmt, x, **options: fmt.quantize(x, offsets=torch.ones(3, dtype=torch.int32), **options),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("spec", ["nvfp4_swizzled", "fp8_per_group_tma", "gptq_int4"])
@pytest.mark.sampled(2)
def test_launches_and_results_do_not_depend_on_earlier_calls(spec, call):
    def described(gpu, rows):
        q = call(fmt, torch.empty(rows, 256, dtype=torch.bfloat16), backend=gpu.backend)
        quantizing, values = gpu.last, q.dequantize(backend=gpu.backend)
        return quantizing, gpu.last, [(t.shape, t.stride()) for t in (*dict(q).values(), values)]

    fmt, seasoned = qdsl.load(spec), Listing()
    for rows in ROWS:
        assert described(seasoned, rows) == described(Listing(), rows), rows
