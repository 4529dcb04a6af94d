import gc
import os
import sys
import tempfile
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# torch and transformers bring a million lasting objects, which the collector would walk again and again.
gc.set_threshold(50_000, 20, 100)


def pytest_configure(config):
    """Tests share one build cache, which is not the user's. Workers inherit it."""
    if "QDSL_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="qdsl-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["QDSL_CACHE_DIR"] = cache.name
    if config.getoption("numprocesses", None):  # then every core has a worker
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a sampled test's cases `make test` takes one from each run of n, at a place that moves along."""
    counts = Counter()
    for item in items:
        marks = {mark.name: mark for mark in item.iter_markers()}
        if "sampled" in marks and not marks.keys() & {"full", "gpu"}:
            run, place = divmod(counts[item.function], share := marks["sampled"].args[0])
            counts[item.function] += 1
            if place != run % share:
                item.add_marker(pytest.mark.full)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def own_plans():
    """A plan holds its kernels, which may follow from one test's cache or tunings."""
    yield
    if plans := sys.modules.get("qdsl.dispatch.plans"):
        plans.forget_plans()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
