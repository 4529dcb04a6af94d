import pytest

import qdsl
from qdsl.timing.workloads import TimedCall, needed_bytes, workload
from tests.support.devices import RecordingGpu
from tests.support.tensors import normal

X = 2 * 64 * 256  # bytes of bf16
CODES = 64 * 256


@pytest.mark.parametrize(
    ("spec", "verb", "given", "nbytes"),
    [
        ("mxfp8", TimedCall.QUANTIZE, [], X + CODES + CODES // 32),
        ("mxfp4", TimedCall.DEQUANTIZE, [], CODES // 2 + CODES // 32 + X),
        ("mxfp8", TimedCall.DUAL, [], X + 2 * (CODES + CODES // 32)),
        ("fp8_per_tensor", TimedCall.QUANTIZE, [], 2 * X + CODES + 4),
        ("fp8_per_tensor", TimedCall.QUANTIZE, ["scale"], X + 4 + CODES + 4),
        ("rms_norm | fp8_per_token", TimedCall.QUANTIZE, [], X + 2 * 256 + CODES + 4 * 64),
        ("smooth | mxfp8", TimedCall.DUAL, [], X + 2 * (256 + 64) + 2 * (CODES + CODES // 32)),
        ("aqlm_2x8", TimedCall.DEQUANTIZE, [], CODES // 4 + 2 * 64 + X),
    ],
)
def test_the_bytes_that_a_call_has_to_move(spec, verb, given, nbytes):
    work = workload(qdsl.load(spec), verb, [normal(64, 256)], given, RecordingGpu().backend)
    assert needed_bytes(work.plan()) == nbytes
