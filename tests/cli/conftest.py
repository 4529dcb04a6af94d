import pytest

from qdsl.cli import main


@pytest.fixture
def cli(capfd):
    """Runs `qdsl`, and gives its exit status, its output and its errors."""

    def run(*args):
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, args)))
        return exit.value.code, *capfd.readouterr()

    return run


@pytest.fixture
def said(cli):
    """Runs `qdsl`, requires an exit status, and gives all that was printed."""

    def run(*args, status=0):
        found, out, err = cli(*args)
        assert found == status, out + err
        return out + err

    return run
