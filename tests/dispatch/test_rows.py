"""`rows=` and `write` under torch's tracers, and in CUDA graphs."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.operands import load
from tests.support.stages import cos_sin
from tests.support.tensors import bits, normal

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CHAIN, GATHERED = load("mla_norm_rope | deepseek_v32_kv"), load("fp8_per_token")


class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("memory", torch.zeros(32, 656, dtype=torch.uint8))
        self.register_buffer("table", cos_sin(32, 64))

    def forward(self, slots, x):
        cache = CHAIN.wrap((32, 576), token=self.memory)
        cache.write(slots, x, weight=1.5, position=slots, cos_sin=self.table)
        return GATHERED.quantize(cache.dequantize(rows=slots), rows=slots // 8).dequantize()


def operands(count, device="cpu"):
    return (torch.arange(count) * 3 - 1).to(device), normal(count, 576, seed=count).to(device)


def assert_as_eager(traced, memory, device="cpu"):
    eager = Step().to(device)
    for count in 5, 9, 12:
        assert bits(traced(*operands(count, device))) == bits(eager(*operands(count, device)))
        assert bits(memory) == bits(eager.memory) and memory.any()


@pytest.mark.parametrize("device", DEVICES)
def test_one_compiled_graph_serves_every_number_of_tokens(device):
    torch.compiler.reset()
    step, counter = (
        Step().to(device),
        CompileCounterWithBackend("aot_eager" if device == "cpu" else "inductor"),
    )
    assert_as_eager(torch.compile(step, fullgraph=True, dynamic=True, backend=counter), step.memory, device)
    assert counter.frame_count == 1


def test_so_does_an_exported_program():
    tokens = {0: torch.export.Dim("tokens", min=2)}
    program = torch.export.export(Step(), operands(4), dynamic_shapes=(tokens, tokens)).module()
    assert_as_eager(program, program.memory)


@pytest.mark.gpu
def test_a_cuda_graph_reads_the_slots_when_it_is_replayed():
    step, eager, (slots, x) = Step().cuda(), Step().cuda(), operands(5, "cuda")
    step(slots - 99, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step(slots, x)
    slots += 4
    graph.replay()
    assert bits(found) == bits(eager(slots, x)) and bits(step.memory) == bits(eager.memory)
