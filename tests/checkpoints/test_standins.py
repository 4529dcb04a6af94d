"""Whatever a loader does to a stand-in gives the values that it would give with the decoded weight."""

import pytest
import torch

import qdsl
from qdsl.checkpoints.own_kind import Settings
from qdsl.checkpoints.standins import StandIn, plain
from tests.support.specs import MINE
from tests.support.tensors import normal

CPU = torch.device("cpu")
A, B = (MINE.quantize(normal(24, 64, seed=seed)) for seed in (0, 1))
STACK = MINE.quantize(normal(3, 8, 64), batched=True)

# Each with the number of quantized parts that result, or None where only decoding gives the values.
LOADERS = {
    "a rank's rows": (lambda a, b, s: a.data.narrow(0, 12, 12).contiguous(), 1),
    "a rank's columns": (lambda a, b, s: a.chunk(2, -1)[1].clone(), 1),
    "fused": (lambda a, b, s: torch.cat([a[:8], b]), 2),
    "heads regrouped": (lambda a, b, s: a.view(2, 3, -1, 64).transpose(0, 1).reshape(24, 64), 1),
    "there and back": (lambda a, b, s: a.t().to("cpu")[16:48].T.view_as(b[:, :32]), 1),
    "experts stacked": (lambda a, b, s: torch.cat([torch.stack([a, b]), torch.stack([b, a])], dim=1), 2),
    "experts picked": (lambda a, b, s: s[torch.tensor([2, 0])][:, 1::2], 1),
    "one expert": (lambda a, b, s: s.mT.permute(0, 2, 1).unbind()[1], 1),
    "transposed": (lambda a, b, s: s.transpose(1, 2), None),
    "through a block": (lambda a, b, s: a[:, 8:40], None),
    "side by side": (lambda a, b, s: torch.cat([a, b], 1), None),
    "interleaved under two scales": (lambda a, b, s: torch.stack([a, b], 1).flatten(0, 1), None),
}


@pytest.mark.parametrize("name", LOADERS)
def test_moves_are_done_to_the_codes(name):
    move, count = LOADERS[name]
    found, wanted = move(*map(StandIn.of, (A, B, STACK))), move(*map(plain, (A, B, STACK)))
    assert isinstance(found, StandIn) and torch.equal(found.decode(), wanted)
    if count is None:
        with pytest.raises(qdsl.QdslError):
            found.parts(CPU)
    else:
        parts = found.parts(CPU)
        assert len(parts) == count and torch.equal(torch.cat([q.dequantize() for q in parts], -2), wanted)


def test_all_else_gets_the_values():
    stand_in, target = StandIn.of(A), torch.zeros(2, 24, 64)
    target[0] = stand_in
    target[1].copy_(stand_in * 2)
    assert torch.equal(target, torch.stack([plain(A), 2 * plain(A)]).float())
    assert torch.equal(stand_in.view(torch.int16), plain(A).view(torch.int16))


def test_a_large_stack_takes_no_memory():
    meta = MINE.quantize(torch.empty(4096, 8192, device="meta"))
    experts = torch.cat([torch.stack([StandIn.of(meta) for _ in range(8)]) for _ in range(2)], 1)
    picked = experts.view(8, 2, 4096, 8192).transpose(1, 2).reshape(8, 8192, 8192)[torch.tensor([1, 5])]
    assert all(each.untyped_storage().nbytes() < 1 << 20 for each in (picked, picked.rows, picked.cols))


def test_a_weights_parts_may_come_in_any_order_but_only_once():
    settings = Settings([MINE])
    stored = [(f"w:{name}", A.raw(name)) for name in A]
    stored[1:1] = [("w", settings.describe(A, transposed=True)), ("mask", torch.ones(20, dtype=torch.uint8))]
    found = dict(settings.stand_ins(stored))
    assert list(found) == ["mask", "w"] and torch.equal(found["w"], plain(A).T)
    for broken, message in (stored[1:], "lacks a part of 'w'"), (stored * 2, "twice"):
        with pytest.raises(qdsl.QdslError, match=message):
            list(settings.stand_ins(broken))
