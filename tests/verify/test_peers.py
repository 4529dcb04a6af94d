"""What docs/fuzzing.md says of other projects' quantizers."""

from pathlib import Path

import pytest

from qdsl import lang
from qdsl.verify import fuzzing
from qdsl.verify.input_limits import Limits
from qdsl.verify.mismatches import compare
from qdsl.verify.peers import Peer, find_device, load_function


def agrees(spec, function, **limits):
    file = Path(__file__).parents[1] / "support" / "against_torchao.py"
    peer = Peer(function, load_function(f"{file}:{function}"), find_device("cpu"))
    cases = fuzzing.cases(lang.load(spec), peer, 60, 0, Limits(("bf16", "f32"), (1, 32), **limits))
    return not any(compare(case, peer) for case in cases)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "mxfp8_swizzled"])
def test_torchaos_mx_departs_only_at_the_ends_of_the_range(name):
    pytest.importorskip("torchao")
    assert agrees(name, name, magnitudes=(1e-30, 3e38))
    assert not agrees(name, name, finite=True)
