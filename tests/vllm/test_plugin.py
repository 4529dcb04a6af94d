"""The plugin in vLLM's own loader, against that loader on the decoded weights and against transformers."""

import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch

import qdsl
from qdsl.checkpoints import convert
from qdsl.checkpoints.modules import Routing
from tests.support.architectures import auto_class, build, gap
from tests.support.models import edit_tensors, save
from tests.support.specs import MINE
from tests.support.vllm_on_cpu import inputs, routing

pytestmark = pytest.mark.full

HEADS = {"hidden_size": 128, "num_attention_heads": 4}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 128}
TOP_1 = HEADS | {"num_experts_per_tok": 1}
EXPERTS_APART = {"enable_expert_parallel": True}


class Case(NamedTuple):
    name: str
    format: object = MINE
    sizes: dict = HEADS
    engine: dict = {}  # noqa: RUF012
    skip: tuple = ()
    activations: str | None = None
    saved: bool = False  # by transformers, and not by `convert`
    layers: dict = {}  # noqa: RUF012
    prepacks: bool = False


CASES = {
    # A process whose first model has no experts can load none later.
    "experts": Case("qwen3_moe"),
    "experts apart": Case("qwen3_moe", "nvfp4", engine=EXPERTS_APART),
    "marlin experts": Case("qwen3_moe", "marlin_int4", WIDE | {"moe_intermediate_size": 256}),
    "saved experts": Case("mixtral", "gguf_q4_0", saved=True, prepacks=True),
    "shared experts": Case("qwen2_moe", "fp3"),
    "a plain projection of the experts": Case("mixtral", skip=("*.w2",)),
    "stacks with biases": Case("gpt_oss"),
    "stacks with biases apart": Case("gpt_oss", "mxfp4", engine=EXPERTS_APART, saved=True),
    "stacks": Case("granitemoe"),
    "stacks and permuted rows": Case("llama4_text", sizes=TOP_1),
    "stacks and permuted rows apart": Case("llama4_text", "awq_int4(block = 1x32)", TOP_1, EXPERTS_APART),
    "no gate": Case("nemotron_h"),
    "latent attention": Case("deepseek_v3", sizes={"topk_method": "noaux_tc"}, prepacks=True),
    **{spec: Case("llama", spec, WIDE) for spec in ("fp3", "nvfp4", "gguf_q4_0", "marlin_int4", "gptq_int3")},
    "one head of keys": Case("llama", sizes=HEADS | {"num_key_value_heads": 1}),
    "parts that do not join": Case("qwen2", "fp8_block(block = 128x64)"),
    "a plain part": Case("qwen2", skip=("*.k_proj", "*.mlp.*")),
    "mixed precision": Case("qwen2_moe", layers={"*.v_proj": "mxfp8", "*.down_proj": "gguf_q5_0"}),
    "fused on disk": Case("phi3", "nvfp4_swizzled"),
    "transposed on disk": Case("gpt2", sizes=HEADS | {"activation_function": "gelu"}),
    "heads interleaved": Case("bloom"),
    "groups interleaved": Case("falcon", sizes=HEADS | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "state space": Case("mamba2", sizes={}),
    "in float16": Case("llama", engine={"dtype": "float16"}),
    "activations": Case("llama", "mxfp8", activations="mxfp8"),
    "activations of experts": Case("qwen3_moe", "mxfp8", activations="mxfp8", saved=True),
}


def write(case, folder):
    """The quantized checkpoint, a plain one of its values, and transformers' model with those."""
    hf, auto = pytest.importorskip("qdsl.hf"), auto_class(case.name)
    format, inputs = qdsl.nn.linear.as_format(case.format), case.activations and qdsl.load(case.activations)
    save(build(case.name, **case.sizes), folder / "plain")
    options = {"activations": inputs, "skip": case.skip, "layers": qdsl.nn.linear.as_formats(case.layers)}
    if case.saved:
        config = hf.QdslConfig(format, **options)
        auto.from_pretrained(folder / "plain", quantization_config=config).save_pretrained(
            folder / "quantized", max_shard_size="30KB"
        )
    else:
        convert(folder / "plain", format, folder / "quantized", kind="qdsl", **options)
    dtype = getattr(torch, case.engine.get("dtype", "bfloat16"))
    model = auto.from_pretrained(folder / "quantized", dtype=dtype)
    save(auto.from_pretrained(folder / "quantized", dtype=dtype).dequantize(), folder / "decoded")
    return model


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("case") for name in CASES}
    return {name: (folder, write(CASES[name], folder)) for name, folder in folders.items()}


@pytest.fixture(scope="module", params=[1, 2])
def served(request, written, serve):
    jobs = {
        (name, kind): {
            "folder": folder / kind,
            "options": CASES[name].engine,
            "prepacks": CASES[name].prepacks,
        }
        for name, (folder, _) in written.items()
        for kind in ("quantized", "decoded")
    }
    return serve(jobs, request.param)


def checked(ranks):
    assert not [each["error"] for each in ranks if "error" in each], ranks[0].get("error")
    return ranks


def experts_in_transformers(model):
    (experts,) = (each for each in model.modules() if isinstance(each, qdsl.nn.Experts))
    x = inputs(model.config.hidden_size, model.dtype)
    weights, chosen = routing(experts.count, model.config.num_experts_per_tok)
    if experts.routing is Routing.TOP_K:
        return experts(x, chosen.long(), weights)
    scores = torch.zeros(len(x), experts.count).scatter(1, chosen.long(), weights).to(x.dtype)
    return experts(x * scores.T[..., None]).unflatten(0, (experts.count, -1)).sum(0)


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_each_rank_has_the_layers_of_the_decoded_model(name, written, served):
    for found, wanted in zip(
        *(checked(served[name, kind]) for kind in ("quantized", "decoded")), strict=True
    ):
        assert found["quantized"] and found["layers"].keys() >= wanted["layers"].keys()
        assert found["prepacked"] == CASES[name].prepacks
        for layer, values in found["layers"].items():
            if layer not in wanted["layers"]:
                assert gap(values, experts_in_transformers(written[name][1])) < 0.01
            elif CASES[name].activations and layer[-8:] != "mlp.gate":
                assert torch.equal(values[:-6], wanted["layers"][layer][:-6])
                assert 0.01 < gap(values[-6:], wanted["layers"][layer][-6:]) < 0.06
            else:
                torch.testing.assert_close(values, wanted["layers"][layer], rtol=0.01, atol=0.001)
                assert torch.equal(values[:-6], wanted["layers"][layer][:-6])


@pytest.mark.parametrize("name", ["experts", "experts apart", "marlin_int4", "stacks with biases"])
def test_a_rank_holds_only_its_share(name, written, served):
    whole = sum(each.nbytes for each in written[name][1].buffers() if each.dtype == torch.uint8)
    ranks = checked(served[name, "quantized"])
    assert all(each["bytes"] == pytest.approx(whole / len(ranks), rel=0.03) for each in ranks)


@pytest.fixture(scope="module")
def others(written, serve, tmp_path_factory):
    lacking = shutil.copytree(written["fp3"][0] / "quantized", tmp_path_factory.mktemp("lacking") / "model")
    edit_tensors(
        lacking / "qdsl.safetensors", lambda state: dict.fromkeys(key for key in state if "k_proj" in key)
    )
    convert(
        save(build("llama", intermediate_size=192), lacking.parent / "plain"),
        qdsl.load("nf4"),
        lacking.parent / "through",
    )
    return serve(
        {
            "dummy": {"folder": written["experts"][0] / "quantized", "options": {"load_format": "dummy"}},
            "compiled": {"folder": written["activations"][0] / "quantized", "compile": True},
            "lacking": {"folder": lacking},
            "through a block": {"folder": lacking.parent / "through"},
        },
        2,
    )


def test_dummy_weights_are_quantized(others):
    for rank in checked(others["dummy"]):
        assert len(rank["quantized"]) == 5 and all(each.isfinite().all() for each in rank["layers"].values())


def test_vllms_compiler_takes_one_graph_for_every_number_of_tokens(others):
    for rank in checked(others["compiled"]):
        assert all(gap(*pair) < 0.02 for pair in rank["compiled"])


def test_what_a_rank_cannot_have_is_refused_by_layer(others):
    assert "lacks the weight of 'model.layers.0.self_attn.qkv_proj'" in others["lacking"][0]["error"]
    message = others["through a block"][1]["error"]
    assert "'model.layers.0.mlp.down_proj' cannot have its share" in message and "1x64 blocks" in message


def test_registering_imports_none_of_the_compiler(environment):
    program = """if True:
        import sys
        from tests.support.vllm_on_cpu import prepare
        prepare()
        from vllm.model_executor.layers.quantization import get_quantization_config
        from vllm.plugins import load_general_plugins
        load_general_plugins()
        print(get_quantization_config("qdsl").get_name())
        print(*sorted(name for name in sys.modules if name.startswith("qdsl.")))
    """
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.split() == ["qdsl", "qdsl.errors", "qdsl.pickles", "qdsl.vllm", "qdsl.vllm.config"]
