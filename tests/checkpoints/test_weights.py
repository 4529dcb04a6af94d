import pytest
import torch
from safetensors.torch import save_file

import qdsl
from qdsl.api.cutting import stack
from qdsl.checkpoints import convert, load_folder, quantize_weight
from tests.support.architectures import build, gap
from tests.support.models import edit_json, edit_tensors, raw_tensors, save, write_shards
from tests.support.tensors import normal, stored

FIRST = "model.layers.0.proj.weight"
TERNARY = [
    "format f { s: f32 per tensor = sum(abs(x)) / (rows * cols) d: i2 = clamp(x / s, -1, 1) decode = d * s }",
    "format f { s: f16 per row = amax(x) d: i2 = x / s decode = d * s }",
    "format f { s: f16 per tensor = amax(x) d: i2 = x / s decode = d * s }",
]


def write_attention(folder):
    """Projections of very different sizes, each in a shard of its own. The second is quantized in strips."""
    parts = {"q": normal(64, 64), "k": normal(8300, 64, seed=1) / 32, "v": normal(32, 64, seed=2) * 4}
    homes = {f"layers.0.{part}_proj.weight": f"{part}.safetensors" for part in parts}
    write_shards(folder, shards=0)
    for (key, name), weight in zip(homes.items(), parts.values(), strict=True):
        save_file({key: weight}, folder / name)
    edit_json(folder / "model.safetensors.index.json", weight_map=homes)
    return dict(zip(homes, parts.values(), strict=True))


@pytest.mark.parametrize("spec", ["compressed_nvfp4", "te_nvfp4", "primus_fp8_tensorwise"])
def test_fused_layers_are_quantized_as_the_one_matrix_that_engines_make(spec, tmp_path):
    format, parts = qdsl.load(spec), write_attention(tmp_path / "in")
    convert(tmp_path / "in", format, tmp_path / "out", kind="qdsl")
    found = load_folder(tmp_path / "out")
    whole = format.quantize(torch.cat(list(parts.values()))).dequantize()
    assert torch.equal(torch.cat([found[key].dequantize() for key in parts]), whole)


def test_they_share_their_scale_when_they_round_stochastically_and_repeat(tmp_path):
    format, parts = qdsl.load("nvfp4(mode = stochastic)"), write_attention(tmp_path / "in")
    for name in "ab":
        convert(tmp_path / "in", format, tmp_path / name)
    first, second = load_folder(tmp_path / "a"), load_folder(tmp_path / "b")
    assert len({first[key]["outer"].item() for key in parts}) == 1
    assert all(stored(first[key]) == stored(second[key]) for key in parts)


def test_ternary_codes_keep_a_scale_of_their_own(tmp_path):
    parts = write_attention(tmp_path / "in")
    convert(tmp_path / "in", qdsl.parse(TERNARY[0]), tmp_path / "out")
    assert all(gap(q.dequantize(), parts[key]) < 0.6 for key, q in load_folder(tmp_path / "out").items())


@pytest.mark.parametrize(
    ("name", "pair"), [("mixtral", ("w1", "w3")), ("llama4_text", ("gate_proj", "up_proj"))]
)
def test_each_experts_gate_and_up_share_a_scale(name, pair, tmp_path):
    convert(
        save(build(name), tmp_path / "in"),
        qdsl.load("compressed_nvfp4"),
        tmp_path / "out",
        kind="compressed-tensors",
    )
    scales = {key.partition(".experts.")[2]: each for key, each in raw_tensors(tmp_path / "out").items()}
    gates, ups = (
        [scales[f"{expert}.{part}.weight_global_scale"].item() for expert in range(4)] for part in pair
    )
    assert gates == ups and len(set(gates)) > 1


@pytest.mark.parametrize("text", TERNARY)
def test_a_ternary_format_passes(text, model, out):
    assert len(convert(model, qdsl.parse(text), out).layers) == 6


def with_first(value):
    return lambda weight: weight.flatten().index_fill(0, torch.tensor(0), value).view_as(weight)


@pytest.mark.parametrize(
    ("text", "change", "message"),
    [
        ("format f = mxfp4", with_first(torch.nan), "not finite to begin with"),
        (
            "format f { s: f16 per row = amax(x) d: e4m3 = x / s decode = d / s * s * s }",
            torch.zeros_like,
            "come back not finite",
        ),
        ("format f { d: e4m3 = x decode = d }", lambda weight: weight / 1e5, "wiped out, as 100.0%"),
        (
            "format f { s: f32 per tensor = amax(x) / 127 d: i8 = x / s decode = d * s }",
            with_first(1e5),
            "wiped out",
        ),
        ("format f { d: e4m3 = x decode = d }", lambda weight: weight * 1e6, "wiped out, with an error"),
    ],
)
def test_a_ruined_layer_is_refused_by_name_and_nothing_is_left(text, change, message, model, out):
    key = "model.layers.3.proj.weight"
    edit_tensors(model / "part1.safetensors", lambda state: {key: change(state[key])})
    with pytest.raises(qdsl.QdslError, match=rf"cannot hold model\.layers\.3\.proj: .*{message}"):
        convert(model, qdsl.parse(text), out)
    assert not out.parent.exists()


def test_one_ruined_expert_is_enough(tmp_path):
    model = build("granitemoe")
    model.model.layers[0].block_sparse_moe.experts.down_proj.data[2] *= 1e-9
    with pytest.raises(qdsl.QdslError, match=r"output_linear: .* wiped out"):
        convert(save(model, tmp_path / "in"), qdsl.load("gguf_q8_0"), tmp_path / "out")


@pytest.mark.parametrize("spec", ["nvfp4_torchao", "compressed_nvfp4"])
def test_a_layer_of_zeros_stays_one(spec, model, out):
    edit_tensors(model / "part0.safetensors", lambda state: {FIRST: state[FIRST] * 0})
    convert(model, qdsl.load(spec), out)
    assert not load_folder(out)[FIRST].dequantize().any()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("nvfp4_swizzled", "fp8_per_group_tma") else pytest.mark.full)
        for name in qdsl.formats()
    ],
)
def test_a_stack_decodes_as_its_matrices_do(name):
    compared = 0
    for shape in ((3, 70), (5, 128), (128, 256)):
        try:
            matrices = [quantize_weight(qdsl.load(name), normal(*shape, seed=seed)) for seed in range(3)]
            wanted = torch.stack([matrix.dequantize() for matrix in matrices])
        except qdsl.QdslError:
            continue
        assert torch.equal(stack(matrices).dequantize(), wanted)
        compared += 1
    if not compared:
        pytest.skip("the format needs given values")
