import pickle

import pytest
import torch

import qdsl
from qdsl.nn import digests
from tests.support.operands import load
from tests.support.released import FOLDER, hash_of_values, library
from tests.support.tensors import normal

RELEASED = torch.load(FOLDER / "states.pt")


def weight(format, shape=(64, 64), dtype=torch.float16):
    return (load(format) if isinstance(format, str) else format).quantize(normal(*shape, dtype=dtype))


def admitted(state, like):
    """The weight that a layer like this one holds after loading the state."""
    state, buffers = dict(state), {name: f"weight_{name}" for name in like}
    digests.admit(state, "", like, buffers)
    assert torch.equal(state[digests.KEY], digests.digest(like))
    return like.format.wrap(like.shape, dtype=like.dtype, **{name: state[buffers[name]] for name in like})


def format_of(case):
    return qdsl.parse(case["text"], case["spec"]) if case["text"] else load(case["spec"])


@pytest.mark.parametrize("case", RELEASED, ids=lambda case: case["spec"])
def test_a_released_state_loads_and_decodes_as_it_did(case):
    for format in (format_of(case), pickle.loads(pickle.dumps(format_of(case)))):
        like = weight(format, case["shape"], case["dtype"])
        assert hash_of_values(admitted(case["state"], like)) == case["decoded"]


def test_a_released_state_loads_into_a_format_from_a_released_file():
    like = library()["compressed_nvfp4"]
    state = torch.load(FOLDER / "layers.pt")["compressed_nvfp4"]
    assert hash_of_values(admitted(state, like)) == hash_of_values(like)


@pytest.mark.parametrize(
    "other",
    [
        {"format": "nvfp4"},
        {"format": "signed_hadamard | compressed_nvfp4"},
        {"shape": (32, 128)},
        {"dtype": torch.bfloat16},
    ],
    ids=str,
)
def test_another_format_shape_or_dtype_is_refused(other):
    like = weight(**{"format": "compressed_nvfp4"} | other)
    for state in (RELEASED[0]["state"], {digests.KEY: digests.digest(weight("compressed_nvfp4"))}):
        with pytest.raises(qdsl.QdslError, match="another format, shape or dtype"):
            admitted(state, like)


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("mxfp4", "mxfp4(rule = even_scale, mode = stochastic)", True),
        ("fp8_per_token", "primus_fp8_rowwise", True),
        ("te_nvfp4_hadamard", "signed_hadamard | te_nvfp4_2d", True),
        ("te_nvfp4", "te_nvfp4_hadamard", False),
        ("primus_mxfp4", "primus_mxfp4_hadamard", False),
        ("primus_mxfp4_hadamard", "signed_hadamard | primus_mxfp4", False),
        ("mxfp8", "mxfp8(element = e5m2)", False),
        ("mxfp8", "mxfp8_swizzled", False),
        ("nf4", "nf4(data_layout = linear)", False),
        ("machete_int4", "machete_int4_a8", False),
    ],
)
def test_a_digest_covers_what_the_bytes_mean_and_not_the_encoder(first, second, same):
    assert torch.equal(digests.digest(weight(first)), digests.digest(weight(second))) == same


def test_names_of_types_layouts_and_values_play_no_part():
    spec = """
    type {0} = table(-1, 1)
    layout {1} = {0} {1} -> {1} {0}
    format {2} {{ data: {0} in {1} = x let {2} = data decode = {2} }}
    """
    first, second = (digests.digest(weight(qdsl.parse(spec.format(*names)))) for names in ("abc", "uvw"))
    assert torch.equal(first, second)
