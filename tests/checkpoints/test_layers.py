import re

import pytest
import torch
from torch import nn

import qdsl
from qdsl import QdslError
from qdsl.checkpoints import choose_layers, convert
from tests.support.architectures import build
from tests.support.models import edit_json, save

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


def test_names_tell_the_heads_of_draft_layers_and_adapters():
    kept = [
        "layers.61.shared_head.head",
        "medusa_head.0.1",
        "layers.0.q_proj.lora_A.default",
        "layers.0.adapter.up",
    ]
    chosen = ["layers.61.mlp.up_proj", "blocks.0.heads.0.key", "layers.0.q_proj.base_layer"]
    assert choose_layers({f"{name}.weight": torch.empty(2, 2) for name in kept + chosen}) == chosen


class Transposing(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Scaling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Dropping(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x)) if self.training else super().forward(x)


class Unbiased(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight)


def test_a_model_is_judged_by_what_its_modules_are():
    block = {
        "named_anew": type("Named", (nn.Linear,), {})(8, 8),
        "transposing": Transposing(8, 8),
        "gate": nn.Linear(8, 16),  # of a GLU
        "embedder": nn.Linear(8, 8),
        "experts": nn.ModuleList(nn.Linear(8, 8) for _ in range(3)),
        "selector": nn.Linear(8, 3),
        "scaling": Scaling(8, 8),
        "dropping": Dropping(8, 8).eval(),
        "unbiased": Unbiased(8, 8),
        "normed": nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
        "positions": nn.Embedding(8, 8),
        "unembedding": nn.Linear(8, 8),
    }
    block["unembedding"].weight = block["positions"].weight
    names = ["named_anew", "transposing", "gate", "embedder", "experts.0", "experts.1", "experts.2"]
    assert choose_layers(nn.Sequential(nn.ModuleDict(block), nn.Linear(8, 4))) == [
        f"0.{name}" for name in names
    ]


def test_a_layer_that_transformers_keeps_in_float32_stays_plain(tmp_path):
    wo = "encoder.block.0.layer.1.DenseReluDense.wo"
    assert wo in choose_layers(build("t5"))
    plan = convert(save(build("t5", torch.float16), tmp_path / "in"), qdsl.load("mxfp8"), tmp_path / "out")
    assert wo not in plan.layers and wo.replace(".wo", ".wi") in plan.layers


def test_experts_are_skipped_by_either_of_their_names(tmp_path):
    source = save(build("mixtral"), tmp_path / "in")
    for number, glob in enumerate(["*.w2", "*.experts.down_proj"]):
        plan = convert(source, qdsl.load("nf4"), tmp_path / str(number), skip=[glob, "*.self_attn.*"])
        assert {name.rpartition(".")[2] for name in plan.layers} == {"w1", "w3"}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "novel"}, "does not know the model type 'novel'"),
        ({"num_hidden_layers": 2}, "it lacks the"),
    ],
)
def test_it_says_when_it_goes_by_names(change, reason, tmp_path):
    edit_json(save(build("llama"), tmp_path / "in") / "config.json", **change)
    plan = convert(tmp_path / "in", qdsl.load("nf4"), tmp_path / "out")
    assert len(plan.layers) == 7 and re.search(f"by their names, as .*{reason}", str(plan))
