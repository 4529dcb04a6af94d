import pytest
import torch

import qdsl
from tests.support.architectures import IDS, build, gap, run
from tests.support.models import save
from tests.support.tensors import stored

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
QdslConfig = pytest.importorskip("qdsl.hf").QdslConfig
Auto, Q8 = transformers.AutoModelForCausalLM, qdsl.load("gguf_q8_0")


def loaded(name, folder):
    return Auto.from_pretrained(save(build(name), folder), quantization_config=QdslConfig(Q8))


def lora(targets):
    return peft.LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM")


def trained(base, config):
    torch.manual_seed(0)
    model = peft.get_peft_model(base, config)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.02)
    losses = []
    for _ in range(3):
        losses.append(model(IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]
    return model.eval()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("name", "targets", "safe"),
    [("llama", "all-linear", False), ("qwen3_moe", ["q_proj", "v_proj"], True), ("gpt2", ["c_attn"], False)],
)
def test_lora_trains_merges_and_is_saved(name, targets, safe, tmp_path):
    model = trained(loaded(name, tmp_path / "plain"), lora(targets))
    adapted = run(name, model)
    with model.disable_adapter():
        assert gap(run(name, model), adapted) > 0.2
    layer = next(each for each in model.modules() if hasattr(each, "base_layer"))
    before, delta = layer.base_layer.weight.dequantize(), layer.get_delta_weight("default").detach()
    merged = model.merge_and_unload(safe_merge=safe)
    assert stored(layer.base_layer.weight) == stored(
        Q8.quantize((before + (delta.bfloat16() if safe else delta)).bfloat16())
    )
    assert gap(run(name, merged), adapted) < 0.03
    assert torch.equal(run(name, Auto.from_pretrained(save(merged, tmp_path / "merged"))), run(name, merged))


def test_an_adapter_is_saved_alone_and_may_be_unmerged(tmp_path):
    model = trained(loaded("llama", tmp_path / "plain"), lora(["q_proj", "down_proj"]))
    wanted = run("llama", model)
    base = Auto.from_pretrained(tmp_path / "plain", quantization_config=QdslConfig(Q8))
    base.load_adapter(save(model, tmp_path / "adapter"))
    assert gap(run("llama", base), wanted) < 0.02
    assert [path.name for path in save(base, tmp_path / "again").glob("*.safetensors")] == [
        "adapter_model.safetensors"
    ]
    model.merge_adapter()
    model.unmerge_adapter()
    assert gap(run("llama", model), wanted) < 0.03


@pytest.mark.parametrize(
    ("name", "skip", "config"),
    [
        ("llama", (), peft.IA3Config(task_type="CAUSAL_LM")),
        ("gpt_oss", (), lora(["o_proj", "down_proj"])),  # which is also the name of the experts' weight
        ("qwen3_moe", "*.experts.*", lora(["o_proj", "gate_proj", "up_proj", "down_proj"])),
    ],
)
def test_a_swapped_model_takes_adapters_and_so_do_experts_that_were_skipped(name, skip, config):
    model = trained(qdsl.nn.swap(build(name), Q8, skip=skip), config)
    assert any(".experts." in key for key in peft.get_peft_model_state_dict(model)) == bool(skip)
    adapted = run(name, model)
    assert gap(run(name, model.merge_and_unload()), adapted) < 0.03
