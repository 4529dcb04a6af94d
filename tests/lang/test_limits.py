"""No spec, however large or damaged, takes long or raises anything but a SpecError."""

import random
import re
import time
from pathlib import Path

import pytest

from qdsl.lang import SpecError, limits, parse, restore
from qdsl.model import graph
from qdsl.model.numbers import BF16
from tests.support.examples import FILES, meaning


def storing(expression, before=""):
    return f"{before}\nformat f {{ d: u8 = {expression} decode = d }}"


def series(first, following, count):
    return first + "".join(following.format(this=i + 1, last=i) for i in range(count))


def doubling(levels):
    return series("fn f0(v) = v + 1", " fn f{this}(v) = f{last}(f{last}(v))", levels)


REFUSED = {
    "text": ("#" * 10**7, "the spec is too long"),
    "name": (storing("a" * 50_000), "this name is too long"),
    "expansion": (storing("f40(x)", doubling(40)), "the format is too large"),
    "butterflies": (storing(series("x", "+hadamard(x+{this},65536)", 1500)), "the format is too large"),
    "copies": (series(storing("f10(x)", doubling(10)), " format g{this}=f", 500), "formats are too large"),
    "calls": (storing("abs(" * 5000 + "x" + ")" * 5000), "nested too deeply"),
    "signs": (storing("-" * 20_000 + "x"), "nested too deeply"),
    "fns": (series("fn f0(v) = v", " fn f{this}(v) = f{last}(v)", 1000), "nested too deeply"),
    "aliases": (series(storing("x") + " format g0=f", " format g{this}=g{last}", 2000), "nested too deeply"),
    "links": (series("stage s0 { yield x }", " stage s{this} = s{last} | s{last}", 50), "chain is too long"),
    "block": (f"format f {{ d: u8 per 1x{'9' * 5000} decode = d }}", "a block's side cannot be inf"),
    "order": (storing("hadamard(x, 1099511627776)"), "the order of 'hadamard' cannot be"),
    "tile": ("layout l = (R r:2048) (C c:1024) -> R C r c", "tile is too large"),
    "axes": (series("layout l = R (C", " a{this}:1", 40) + ") -> R", "too many axes"),
    "array": ("format f { array a: u8[65536, 65536] d: u8 decode = d }", "the array 'a' is too large"),
    "errors": ("format {\n" * 5000, "stopped after 20 errors"),
}


@pytest.mark.parametrize(("text", "message"), REFUSED.values(), ids=REFUSED)
def test_a_spec_past_a_limit_is_refused_quickly_and_briefly(text, message):
    start = time.process_time()
    with pytest.raises(SpecError, match=message) as caught:
        parse(text)
    assert time.process_time() - start < 3  # one second, with a margin for slow machines
    assert len(str(caught.value)) < 10_000


@pytest.mark.parametrize(
    ("text", "nodes"),
    [
        (storing("x" + " + x" * 3000), 3000),
        (
            series("format f { let a0 = x", " let a{this} = -a{last}", 2000) + " d: u8 = a2000 decode = d }",
            2000,
        ),
        (storing("(" * 5000 + "x" + ")" * 5000), 0),
        (storing("abs(" * 99 + "x" + ")" * 99), 99),
        (storing("f40(x)", series("fn f0(v) = v", " fn f{this}(v) = f{last}(v) + f{last}(v)", 40)), 40),
        (series(storing("-" * 99 + "x") + " format g0 = f", " format g{this} = g{last}", 95), 99),
    ],
    ids=["sum", "lets", "parentheses", "calls", "repeated calls", "aliases"],
)
@pytest.mark.sampled(2)
def test_a_large_spec_within_the_limits_works(text, nodes):
    assert len(graph.walk([restore(parse(text).export()).recipe(BF16).decode])) == nodes + 3


def test_the_docs_state_every_limit():
    table = (Path(__file__).parents[2] / "docs" / "language.md").read_text().partition("## Limits")[2]
    for name, limit in vars(limits).items():
        assert not name.isupper() or re.search(rf"\b{limit:,}\b", table), name


def mutate(rng, tokens, vocabulary):
    """Most changes put a word for a word, which gets past the parser to the checker."""
    tokens = tokens.copy()
    for _ in range(rng.choice([1, 1, 2, 4])):
        place = rng.randrange(len(tokens))
        if rng.random() < 0.8:
            place = rng.choice([i for i, token in enumerate(tokens) if token[0].isalnum()])
            tokens[place] = rng.choice(
                [word for word in rng.choice([tokens, vocabulary]) if word[0].isalnum()]
            )
        else:
            tokens[place : place + rng.randrange(4)] = rng.sample(vocabulary, rng.randrange(3))
    return " ".join(tokens)


@pytest.mark.parametrize("rounds", [150, pytest.param(5000, marks=pytest.mark.full)])
def test_mutated_text_gives_a_format_or_a_spec_error(rounds):
    texts = [re.sub("#.*", "", path.read_text()) for path in FILES]
    specs = [re.findall(r"\d+x\d+|[\d.]+(?:e-?\d+)?|\w+|->|[=!<>]=|\S", text) for text in texts]
    oddities = ["0", "1e999", "0x0", "3x5", "deprecated", '"', "\0", "\n", "\ud800", "é", "mx", "out", "by"]
    vocabulary = sorted({*oddities, *(token for tokens in specs for token in tokens)})
    rng, accepted = random.Random(rounds), 0
    for _ in range(rounds):
        text = mutate(rng, rng.choice(specs), vocabulary)
        try:
            definition = parse(text)
        except SpecError as error:
            assert str(error).startswith(("<spec>", "specs/")), text
        else:
            accepted += 1
            assert meaning(restore(definition.export())) == meaning(definition), text
    assert accepted > rounds // 100
