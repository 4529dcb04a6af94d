import pytest
import torch

from qdsl import QdslError
from qdsl.checkpoints import choose_layers

CHOSEN = [
    "model.layers.0.self_attn.q_proj",
    "model.layers.0.mlp.gate_proj",
    "model.layers.10.mlp.experts.3.w1",
    "h.0.mlp.c_fc",
]
KEPT = [
    "model.embed_tokens",
    "wte",
    "lm_head",
    "model.layers.0.mlp.gate",
    "model.layers.0.mlp.shared_expert_gate",
    "model.layers.0.mlp.router",
    "model.layers.61.embed_tokens",
]
TENSORS = {f"{layer}.weight": torch.empty(2, 2) for layer in CHOSEN + KEPT} | {
    "model.layers.0.norm.weight": torch.empty(2),
    "model.layers.0.conv.weight": torch.empty(2, 2, 2),
    "model.layers.0.ids.weight": torch.empty(2, 2, dtype=torch.int64),
    "h.0.attn.bias": torch.empty(2, 2),
}


def test_projections_are_chosen_and_tables_heads_and_routers_are_not():
    assert choose_layers(TENSORS) == CHOSEN


def test_skip_takes_globs():
    assert choose_layers(TENSORS, ["*_proj", "lm_head"]) == CHOSEN[2:]


@pytest.mark.parametrize(("skip", "message"), [("q_proj", "no layer matches 'q_proj'"), ("*", "no layer to")])
def test_a_glob_that_matches_none_or_all_is_refused(skip, message):
    with pytest.raises(QdslError, match=message):
        choose_layers(TENSORS, [skip])
