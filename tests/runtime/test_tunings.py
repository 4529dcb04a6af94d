import pytest

import qdsl
from qdsl import lang
from qdsl.codegen import Tuning, generate
from qdsl.codegen.targets import TARGETS
from qdsl.model.numbers import BF16, F16
from qdsl.runtime.aot.kernel_sets import dense_call, kernel_sets, plain_jobs
from qdsl.runtime.compile import tunings
from tests.support.devices import RecordingGpu
from tests.support.tensors import normal

WIDE = Tuning(threads=512, elements=16, staged=False)


def site(spec="mxfp8", rows=8, cols=1024, dtype=BF16, target="sm_90"):
    job = next(plain_jobs(lang.load(spec).recipe(dtype), dtype))
    return tunings.Site(job, dense_call(job, rows, cols), TARGETS[target])


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QDSL_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_looking_writes_nothing(cache):
    assert tunings.tuning_for(*site()) == Tuning() and not any(cache.iterdir())


def test_a_tuning_serves_the_calls_of_its_variant_and_no_others():
    tunings.keep(site(), WIDE)
    assert tunings.tuning_for(*site()) == tunings.tuning_for(*site(rows=100)) == WIDE
    others = site("mxfp4"), site(rows=1 << 20), site(cols=2048), site(dtype=F16), site(target="sm_89")
    assert [tunings.tuning_for(*other) for other in others] == [Tuning()] * len(others)


@pytest.mark.parametrize("content", [b"", b'{"threads": 5', b"\xff", b"[]", b'{"warps": 4}'])
def test_a_damaged_tuning_is_passed_over(cache, content):
    tunings.keep(site(), WIDE)
    (file,) = cache.glob("tunings/*")
    file.write_bytes(content)
    assert tunings.tuning_for(*site()) == Tuning()


def test_a_trial_lists_its_sites_and_overrides_the_cache_while_it_lasts():
    here = site()
    tunings.keep(here, WIDE)
    for trial, expected in ((Tuning(), Tuning()), (None, WIDE)):
        with tunings.trying(trial) as seen:
            assert tunings.tuning_for(*here) == expected
        assert tunings.tuning_for(*here) == WIDE and seen == [here]


def test_calls_and_builds_take_the_tuned_kernel():
    tunings.keep(site(), WIDE)
    tuned = generate(*site(), WIDE).source.text
    assert tuned != generate(*site()).source.text
    device = RecordingGpu()
    qdsl.load("mxfp8").quantize(normal(8, 1024), backend=device.backend)
    assert [program.source.text for program in device.prepared] == [tuned]
    built = kernel_sets(lang.load("mxfp8").recipe(BF16), BF16, 1024, TARGETS["sm_90"])
    assert tuned in [kernels.program.source.text for kernels in built]
