"""The manual's examples, run page by page in a scratch folder, and its links.

A fenced block's first word says what is done with it:

qdsl      is parsed, unless it is marked `wrong`
python    is executed, in a namespace that the page's blocks share
sh        each `qdsl` or `torchrun` command must succeed
console   each command after `$` must print what follows it, in which `...` stands for anything

A block that starts with a comment such as `# mine.py` is saved under that name, and Python is then not
executed. Those marked `gpu` or `full` run in a test with that marker, which has the page's saved files but
none of its other names.
"""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import qdsl
from qdsl.cli import main
from qdsl.codegen.targets import TARGETS
from tests.support.models import write_llama

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*) ?(\w*)\n(.*?)^```$", re.M | re.S)

# A folder of this name holds a tiny model, so nothing is downloaded.
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# These commands have tests of their own; here a little of their work shows that they are spelled right.
SHORTER = {"fuzz": ["--examples", "11"], "build": ["--no-matmul"]}
CASES_AND_SECONDS = re.compile(r"\d+ (cases clean on \S+) \(.*\)")


class Block(NamedTuple):
    language: str
    mark: str
    text: str
    line: int

    @property
    def file(self):
        found = re.match(r"# (\w+\.(?:py|qdsl))\n", self.text)
        return found and Path(found[1])

    @property
    def marker(self):
        return self.mark if self.mark in ("gpu", "full") else ""

    @property
    def steps(self):
        """What there is to run: the whole text, commands, or commands with what they print."""
        match self.language:
            case "qdsl" if self.mark != "wrong":
                return [self.text]
            case "python" if not self.file:
                return [self.text]
            case "sh":
                return re.findall(r"^(?:qdsl|torchrun) .*", self.text.replace("\\\n", ""), re.M)
            case "console":
                return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", self.text, re.M)
        return []


def blocks(page):
    text = page.read_text()
    return [Block(*found.groups(), text.count("\n", 0, found.start(3))) for found in FENCED.finditer(text)]


def prose(page):
    return FENCED.sub("", page.read_text())


def runs():
    """A case for each page and marker under which there is something to run."""
    for page in PAGES:
        for marker in sorted({block.marker for block in blocks(page) if block.steps}):
            marks = getattr(pytest.mark, marker) if marker else ()
            yield pytest.param(page, marker, id=f"{page.stem}-{marker}".rstrip("-"), marks=marks)


class Reader:
    """Follows one page."""

    def __init__(self, page, capture):
        self.page, self.capture, self.names = page, capture, {"__name__": page.stem}

    def follow(self, block):
        for step in block.steps:
            match block.language:
                case "qdsl":
                    qdsl.parse(f"{step} format in_case_there_is_none = mxfp8")
                case "python":
                    exec(compile("\n" * block.line + step, self.page, "exec"), self.names)
                case "sh":
                    status, output = self.run(step)
                    assert status == 0, f"{step}\n{output}"
                case "console":
                    command, shown = step
                    assert_shows(shown, self.run(command)[1])

    def run(self, command):
        """The exit status, and all that was printed."""
        program, *args = shlex.split(command, comments=True)
        if MODEL in args:
            write_llama(Path(MODEL))
        self.capture.readouterr()
        if program == "torchrun":
            status = subprocess.run([sys.executable, "-m", "torch.distributed.run", *args]).returncode
        else:
            with pytest.raises(SystemExit) as exit:
                main([*args, *SHORTER.get(args[0], ())])
            status = exit.value.code
        return status, "".join(self.capture.readouterr())


def assert_shows(shown, printed):
    shown, printed = (CASES_AND_SECONDS.sub(r"\1", text) for text in (shown, printed))
    assert re.fullmatch(".*".join(map(re.escape, shown.split("..."))), printed, re.S), printed


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It has what the commands name of a checkout, and they may write anywhere in it."""
    for name in ("docs", "tests/support"):
        shutil.copytree(ROOT / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.mark.parametrize(("page", "marker"), list(runs()))
def test_examples(page, marker, folder, capfd):
    reader = Reader(page, capfd)
    for block in blocks(page):
        if block.file:
            block.file.write_text(block.text)
        if block.marker == marker:
            reader.follow(block)


def test_the_quickstart(capsys):
    runpy.run_path(str(ROOT / "docs" / "quickstart.py"))
    assert "equal the emulator's" in capsys.readouterr().out


def test_the_readme_shows_the_spec_that_make_runs():
    assert qdsl.parse(blocks(PAGES[0])[0].text) == qdsl.load(ROOT / "docs" / "my_fp4.qdsl")


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}) |" not in prose(PAGES[0])] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_paths_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
    paths = re.findall(r"`((?:qdsl|specs|templates|tests|benchmarks|docs)/[\w./]*)`", prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_table_of_targets_is_the_compilers():
    rows = (line.strip("| ").split(" | ") for line in prose(ROOT / "docs" / "targets.md").splitlines())
    table = {
        row[0].strip("`"): (*row[2:5], row[5] != "compiled and simulated") for row in rows if len(row) == 6
    }
    del table["Target"]
    assert table == {
        name: (str(target.wave), ", ".join(map(str, target.native)), str(target.fp8), target.run_on_hardware)
        for name, target in TARGETS.items()
    }
