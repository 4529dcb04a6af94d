import pytest

from tests.support.models import write_shards


@pytest.fixture
def model(tmp_path):
    return write_shards(tmp_path / "model")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "out"
