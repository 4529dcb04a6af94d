"""Calls that torch traces: they go through the registered ops, and must equal eager calls."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import qdsl
from tests.support.tensors import bits, normal, stored

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TMA, SWIZZLED = qdsl.load("fp8_per_group_tma"), qdsl.load("mxfp4_swizzled")
NORMED = qdsl.load("add_rms_norm | fp8_per_token")
NOISY = qdsl.load("mx(mode = stochastic)")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "qdsl":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def described(q):
    return {name: (tensor.dtype, tensor.shape, tensor.stride()) for name, tensor in q.items()}


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, backend=backend)


@pytest.mark.parametrize("fmt", [TMA, SWIZZLED, qdsl.load("marlin_int4")], ids=repr)
def test_fake_and_meta_tensors_get_the_real_shapes_and_strides(fmt):
    x = normal(2, 130, 256)
    expected = described(fmt.quantize(x, batched=True))
    assert described(fmt.quantize(x.to("meta"), batched=True)) == expected
    with FakeTensorMode() as mode:
        q = fmt.quantize(mode.from_tensor(x), batched=True)
        assert q.dequantize().shape == x.shape
    assert described(q) == expected


def test_no_argument_of_an_op_breaks_a_line():
    """Inductor copies them into comments of the Python that it writes."""
    with Recorder() as recorder:
        qdsl.matmul(normal(2, 256), SWIZZLED.quantize(normal(128, 256)))
    texts = [
        argument for _, arguments in recorder.calls for argument in arguments if isinstance(argument, str)
    ]
    assert sum("format mxfp4_swizzled" in text for text in texts) == 2
    assert not any("\n" in text for text in texts)


def test_mistakes_are_named_on_the_meta_device_too():
    with pytest.raises(qdsl.QdslError, match="does not broadcast"):
        TMA.quantize(torch.empty(4, 256, device="meta"), scale=torch.empty(5, device="meta"))


@pytest.mark.parametrize("device", DEVICES)
def test_opcheck_passes(device):
    # opcheck compares tensors with arithmetic, which torch lacks for its 8-bit floats.
    x = normal(2, 6, 256).to(device)
    fmt = qdsl.load("add_rms_norm | symmetric_int(element = u8, scale_layout = tma_aligned)")
    given = {"residual": -x, "weight": 1.5, "batched": True}
    with Recorder() as recorder:
        fmt.quantize(x, out=fmt.quantize(x, **given), **given).dequantize()
    assert [op.name() for op, _ in recorder.calls] == ["qdsl::run", "qdsl::run_into", "qdsl::run"]
    for op, args in recorder.calls:
        torch.library.opcheck(op, args)


@pytest.mark.parametrize("device", DEVICES)
def test_one_graph_serves_every_row_count(device):
    def step(x):
        rowwise, colwise = TMA.quantize_dual(x, colwise=SWIZZLED)
        return SWIZZLED.quantize(x), rowwise, colwise.dequantize(), rowwise.values("scale")

    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(step, counter)
    for rows in (130, 256, 301):
        x = normal(rows, 256).to(device)
        torch._dynamo.mark_dynamic(x, 0)
        found = fast(x)
        expected = step(x)
        assert list(map(stored, found[:2])) == list(map(stored, expected[:2]))
        assert list(map(bits, found[2:])) == list(map(bits, expected[2:]))
    assert counter.frame_count == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_calls_write_the_callers_tensors(device, backend):
    def step(x, residual, weight, old):
        q = NORMED.quantize(x, residual=residual, weight=weight, bound=2.5, out={"new_residual": residual})
        return q, TMA.quantize(x, out=old)

    x, weight = normal(3, 256).to(device), normal(256).to(device)
    residual, old = -2 * x, TMA.quantize(-x)
    expected = NORMED.quantize(x, residual=residual, weight=weight, bound=2.5)
    found, _ = compiled(step, backend)(x, residual, weight, old)
    assert stored(found) == stored(expected) and bits(residual) == bits(-x)
    assert stored(old) == stored(TMA.quantize(x))


@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
)
def test_compiled_calls_write_e8m0_scales(device, backend):
    x = normal(3, 256).to(device)
    old = SWIZZLED.quantize(4 * x)
    compiled(lambda x, old: SWIZZLED.quantize(x, out=old), backend)(x, old)
    assert stored(old) == stored(SWIZZLED.quantize(x))


def test_inductor_lowers_mutating_calls_that_read_or_allocate_e8m0_scales():
    def step(x, data, y):
        SWIZZLED.quantize(x, out={"data": data}).dequantize(out=y)

    x, y = normal(3, 256), torch.empty(3, 256)
    compiled(step, "inductor")(x, torch.empty(3, 128, dtype=torch.uint8), y)
    assert bits(y) == bits(SWIZZLED.quantize(x).dequantize(torch.float32))


def test_seeds_and_groups_stay_run_time_values():
    def step(x, seed, offsets):
        q = NOISY.quantize(x, seed=seed, offsets=offsets)
        return NOISY.wrap(x.shape, offsets=offsets, data=q["data"], scale=q["scale"]).dequantize()

    counter = CompileCounterWithBackend("aot_eager")
    fast, x = compiled(step, counter), normal(6, 64)
    for seed in range(2, 7):
        offsets = torch.tensor([seed, 6], dtype=torch.int32)
        assert bits(fast(x, seed, offsets)) == bits(step(x, seed, offsets))
    assert counter.frame_count <= 2


@pytest.mark.parametrize("device", DEVICES)
def test_the_gradient_passes_straight_through_a_compiled_graph(device):
    x = normal(4, 64).to(device).requires_grad_()
    y = compiled(lambda x: SWIZZLED.fake_quantize(x) * 2)(x)
    y.sum().backward()
    assert bits(y) == bits(SWIZZLED.quantize(x).dequantize() * 2) and x.grad.eq(2).all()


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_any_row_count(strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return TMA.quantize(x).dequantize()

    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(Model(), (normal(6, 256),), dynamic_shapes=[rows], strict=strict)
    x = normal(9, 256)
    assert bits(program.module()(x)) == bits(Model()(x))


FIRST_CALL = """
import sys, torch, qdsl
fmt = qdsl.load("fp8_per_group_ue8m0")
fast = torch.compile(lambda x: fmt.quantize(x), fullgraph=True, dynamic=True)
for rows in (6, 131):
    x = torch.randn(rows, 640, device=sys.argv[1])
    found, expected = fast(x), fmt.quantize(x)
    assert [found.tobytes(name) for name in found] == [expected.tobytes(name) for name in expected]
"""


@pytest.mark.parametrize("device", DEVICES)
def test_a_process_may_make_its_first_call_inside_torch_compile(device):
    subprocess.run([sys.executable, "-c", FIRST_CALL, device], check=True)
