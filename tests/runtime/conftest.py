import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """The stand-in for the drivers."""
    path = tmp_path_factory.mktemp("driver") / "stand_in.so"
    subprocess.run(
        ["c++", "-shared", "-fPIC", Path(__file__).parents[1] / "support" / "stand_in.cpp", "-o", path],
        check=True,
    )
    return path
