import pytest

import qdsl
from qdsl.timing.workloads import Verb, needed_bytes, workload
from tests.support.devices import RecordingGpu
from tests.support.tensors import normal

X = 2 * 64 * 256  # bytes of bf16
CODES = 64 * 256


@pytest.mark.parametrize(
    ("spec", "verb", "given", "nbytes"),
    [
        ("mxfp8", Verb.QUANTIZE, [], X + CODES + CODES // 32),
        ("mxfp4", Verb.DEQUANTIZE, [], CODES // 2 + CODES // 32 + X),
        ("mxfp8", Verb.DUAL, [], X + 2 * (CODES + CODES // 32)),
        ("fp8_per_tensor", Verb.QUANTIZE, [], 2 * X + CODES + 4),
        ("fp8_per_tensor", Verb.QUANTIZE, ["scale"], X + 4 + CODES + 4),
        ("rms_norm | fp8_per_token", Verb.QUANTIZE, [], X + 2 * 256 + CODES + 4 * 64),
        ("smooth | mxfp8", Verb.DUAL, [], X + 2 * (256 + 64) + 2 * (CODES + CODES // 32)),
        ("aqlm_2x8", Verb.DEQUANTIZE, [], CODES // 4 + 2 * 64 + X),
    ],
)
def test_the_bytes_that_a_call_has_to_move(spec, verb, given, nbytes):
    work = workload(qdsl.load(spec), verb, [normal(64, 256)], given, RecordingGpu().backend)
    assert needed_bytes(work.plan()) == nbytes
