"""Library formats against bytes that their peers' own code produced."""

import pytest
import torch

from tests.support.library import assert_bytes, assert_same, quantize
from tests.support.operands import load
from tests.support.peers import FOLDER, recorded

NAMES = sorted(path.stem for path in FOLDER.glob("*.npz"))


def given(name, tensors):
    if "in_zeros" not in tensors:
        return {}
    groups = {"g_idx": tensors["in_g_idx"]} if "act_order" in name else {}
    return {"scales": tensors["in_scales"], "qzeros": tensors["in_zeros"] - 1, **groups}


@pytest.mark.parametrize("name", [name for name in NAMES if "aqlm" not in name])
def test_quantizing_gives_the_peers_bytes(name):
    tensors = recorded(name)
    # TransformerEngine's Python reference turns an input of -0 into +0.
    q = quantize(
        name, tensors["in_x"] + 0 if name.startswith("te_") else tensors["in_x"], **given(name, tensors)
    )
    wanted = {key.removeprefix("peer_"): each for key, each in tensors.items() if key.startswith("peer_")}
    if "decoded" in wanted:
        assert_same(q.dequantize(), wanted.pop("decoded"))
    if "int3" in name:  # whose words are a transposed view
        assert_same(q["qweight"], wanted.pop("qweight"))
    assert_bytes(q, **wanted)


@pytest.mark.parametrize("name", ["aqlm_1x16", "aqlm_2x8"])
def test_decoding_gives_the_peers_values(name):
    tensors = recorded(name)
    wanted = tensors.pop("peer_decoded")
    stored = {key.removeprefix("in_"): each for key, each in tensors.items()}
    assert_same(load(name).wrap(wanted.shape, dtype=torch.float16, **stored).dequantize(), wanted)
