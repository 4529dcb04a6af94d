"""Several formats in one model: `--layer`, and `layers=` wherever a model is quantized."""

import pytest
import torch

import qdsl
from qdsl import QdslError, Quantized
from qdsl.checkpoints import convert, load_folder
from tests.support.architectures import auto_class, build, decoded_state, hollow
from tests.support.models import raw_tensors, save, write_shards
from tests.support.tensors import stored

NVFP4, FP8, NF4 = map(qdsl.load, ("nvfp4", "mxfp8", "nf4"))


def test_each_layer_has_the_format_of_the_last_glob_that_names_it(tmp_path):
    source = write_shards(tmp_path / "model")
    globs = {"*.[1-4].proj": FP8, "*.4.*": NF4, "*.3.*": NVFP4}
    plan = convert(source, NVFP4, tmp_path / "out", layers=globs, skip=["*.2.*"])
    assert str(plan).startswith("3 layers in nvfp4, 1 in mxfp8, 1 in nf4, as a checkpoint of qdsl's own kind")
    found, weights = load_folder(tmp_path / "out"), raw_tensors(source)
    for number, format in {0: NVFP4, 1: FP8, 3: NVFP4, 4: NF4, 5: NVFP4}.items():
        key = f"model.layers.{number}.proj.weight"
        assert found[key].format == format and stored(found[key]) == stored(format.quantize(weights[key]))
    assert not isinstance(found["model.layers.2.proj.weight"], Quantized)


def test_one_format_after_all_may_be_compressed_tensors(tmp_path):
    source, w8a8 = write_shards(tmp_path / "model"), qdsl.load("compressed_w8a8")
    assert convert(source, NF4, tmp_path / "out", layers={"*": w8a8}).scheme.title == "W8A8"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": {"*.norm": FP8}}, "matches none of the layers that are quantized"),
        ({"layers": {"*.1.*": FP8}, "skip": ["*.1.*"]}, "matches none"),
        ({"layers": {"*.1.*": "mxfp8"}}, "must be a Format"),
        ({"layers": {"*.1.*": FP8}, "kind": "compressed-tensors"}, "in one format"),
        ({"layers": {"*.1.*": qdsl.load("gguf_q4_k")}}, r"gguf_q4_k cannot hold.*\n  model.layers.1.proj:"),
        ({"layers": {"*.1.*": qdsl.load("te_nvfp4_hadamard")}}, "cannot hold model.layers.1.proj: .*rotated"),
    ],
)
def test_mistakes_write_nothing(options, message, tmp_path):
    with pytest.raises(QdslError, match=message):
        convert(write_shards(tmp_path / "model"), NF4, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_conversion_is_not_resumed_with_other_globs(tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    source = write_shards(tmp_path / "model")
    with pytest.raises(KeyboardInterrupt):
        convert(source, NF4, tmp_path / "out", layers={"*.1.*": FP8}, progress=interrupt)
    for globs in ({"*.0.*": FP8}, None):
        with pytest.raises(QdslError, match="with other options"):
            convert(source, NF4, tmp_path / "out", layers=globs)


@pytest.mark.parametrize(
    ("name", "globs"),
    [
        ("mixtral", {"*.v_proj": FP8, "*.experts.down_proj": NF4}),
        pytest.param("gpt_oss", {"*.experts": FP8}, marks=pytest.mark.full),
        pytest.param("nomic_bert", {"*.k_proj": FP8}, marks=pytest.mark.full),
    ],
)
def test_convert_swap_and_transformers_agree(name, globs, tmp_path):
    config, auto = pytest.importorskip("qdsl.hf").QdslConfig(NVFP4, layers=globs), auto_class(name)
    convert(save(build(name), tmp_path / "plain"), NVFP4, tmp_path / "out", layers=globs)
    swapped = qdsl.nn.swap(build(name), NVFP4, layers=globs)
    on_the_fly = auto.from_pretrained(tmp_path / "plain", quantization_config=config)
    for model in (
        auto.from_pretrained(tmp_path / "out"),
        qdsl.nn.load(hollow(name), tmp_path / "out"),
        on_the_fly,
        auto.from_pretrained(save(on_the_fly, tmp_path / "saved")),
    ):
        assert {each.format for each in model.modules() if hasattr(each, "format")} == {
            NVFP4,
            *globs.values(),
        }
        torch.testing.assert_close(decoded_state(model), decoded_state(swapped), rtol=0, atol=0)
