import pytest
import torch

from tests.support.library import assert_same, assert_tensors, quantize, rows_of, varied
from tests.support.tensors import normal

# The peer's preset, its storage, and the block.
SCHEMES = {
    "compressed_fp8_channel": ("FP8_DYNAMIC", "float-quantized", (1, 256)),
    "compressed_fp8_block": ("FP8_BLOCK", "float-quantized", (128, 128)),
    "compressed_w8a8": ("W8A8", "int-quantized", (1, 256)),
    "compressed_w4a16": ("W4A16", "pack-quantized", (1, 128)),
    "compressed_w4a16_asym": ("W4A16_ASYM", "pack-quantized", (1, 128)),
    "compressed_nvfp4": ("NVFP4A16", "nvfp4-pack-quantized", (1, 16)),
    "compressed_mxfp4": ("MXFP4A16", "mxfp4-pack-quantized", (1, 32)),
}


def by_the_peer(name, x):
    """The checkpoint's tensors, and the weight that they load as."""
    from compressed_tensors import compressors, quantization
    from compressed_tensors.quantization import utils as helpers

    preset, storage, (height, width) = SCHEMES[name]
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    blocks = x.view(len(x) // height, height, -1, width)
    state = {"weight": x}
    if preset.startswith("NVFP4"):
        state["weight_global_scale"] = helpers.generate_gparam(x.min(), x.max())
    state["weight_scale"], state["weight_zero_point"] = helpers.calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, state.get("weight_global_scale")
    )
    compressor = compressors.BaseCompressor.get_value_from_registry(storage)
    saved = compressor.compress(state, scheme)
    return saved, compressor.decompress(saved, scheme)["weight"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", SCHEMES)
def test_tensors_and_loaded_weights(name, dtype):
    x = varied(256, 256, dtype, binades=6)
    x[:128, :128] = 0
    x[129], x[130], x[131] = 0, x[130].abs(), -x[131].abs()
    saved, loaded = by_the_peer(name, x)
    q = quantize(name, x)
    expected = {
        "weight_codes" if key == "weight" else key: t for key, t in saved.items() if key != "weight_shape"
    }
    assert set(q) == set(expected)
    assert_tensors(q, **expected)
    assert_same(q.dequantize(loaded.dtype), loaded)


def test_mxfp4_differs_on_subnormal_f16_which_it_keeps():
    x = rows_of([2**-16], dtype=torch.float16)
    assert not by_the_peer("compressed_mxfp4", x)[1].any()
    assert torch.equal(quantize("compressed_mxfp4", x).dequantize(), x)


@pytest.mark.parametrize(
    ("name", "size", "bound"),
    [
        ("compressed_nvfp4", 2e-3, 0.1),
        ("compressed_fp8_channel", 2e-6, 0.03),
        ("compressed_w8a8", 1e-6, 0.02),
        ("compressed_w4a16_asym", 1.3e4, 0.11),
    ],
)
def test_f16_weights_that_the_peer_loses(name, size, bound):
    x = (normal(64, 256, dtype=torch.float32) * size).half()
    ours, theirs = quantize(name, x).dequantize(), by_the_peer(name, x)[1]
    errors = [(each.double() - x).norm() / x.double().norm() for each in (ours, theirs)]
    assert errors[0] < bound and not errors[1] < 2 * bound


@pytest.mark.parametrize("name", SCHEMES)
def test_a_nan_weight_loads_as_nan(name):
    assert quantize(name, rows_of([torch.nan, 1])).dequantize()[0, 0].isnan()
