"""Train one small transformer in bf16 and in quantized recipes, from the same seeds, and compare the losses.
Then time a training step of a large MLP in bf16, in torchao's float8 and in `hybrid`.

python benchmarks/training.py            # on a GPU, in two minutes; it needs torchao
python benchmarks/training.py --tiny     # the losses alone, anywhere, to see that it runs
"""

import argparse
import math
import statistics
import sysconfig
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import qdsl.nn

BYTES, HEAD_WIDTH, POINTS, HELD_OUT_BATCHES = 256, 32, 10, 8
TIMED, TIMED_TOKENS, TIMED_ROUNDS, TIMED_STEPS = ("bf16", "torchao", "hybrid"), 8192, 3, 16


class Size(NamedTuple):
    width: int
    depth: int
    context: int
    batch: int
    steps: int
    text_bytes: int


SMALL = Size(width=256, depth=4, context=256, batch=32, steps=600, text_bytes=8 << 20)
TINY = Size(width=32, depth=1, context=16, batch=4, steps=10, text_bytes=1 << 16)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.before_attention(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.before_mlp(x))))


class Transformer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(BYTES, size.width), nn.Embedding(size.context, size.width)
        self.blocks = nn.Sequential(*(Block(size.width) for _ in range(size.depth)))
        self.norm, self.head = nn.LayerNorm(size.width), nn.Linear(size.width, BYTES)
        for table in (self.tokens, self.places):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss in nats a byte."""
        with torch.autocast(windows.device.type, torch.bfloat16, cache_enabled=False):
            logits = self.head(self.norm(self.blocks(self.tokens(windows[:, :-1]) + self.places.weight)))
        return functional.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())


def read_windows(size: Size) -> Tensor:
    """Python's own library, which is at hand wherever this runs, in shuffled windows."""
    text = bytearray()
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        if len(text) < size.text_bytes:
            text += path.read_bytes()
    windows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, size.context + 1, size.context).long()
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]


def replayable(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """The step as a CUDA graph, since at this size launching kernels takes longer than running them."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    stream.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        loss = step()
    return lambda: graph.replay() or loss


def train(recipe: str, size: Size, windows: Tensor, seed: int) -> tuple[Tensor, float]:
    """The loss at each step, and at the end on windows that it never saw."""
    torch.manual_seed(seed)
    model = Transformer(size).to(windows.device)
    if recipe != "bf16":
        qdsl.nn.swap(model, qdsl.nn.recipe(recipe))
    held_out, seen = windows.tensor_split([HELD_OUT_BATCHES * size.batch])
    batch = seen[: size.batch].clone()

    def gradients() -> Tensor:
        model.zero_grad()
        loss = model(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return loss.detach()

    step = replayable(gradients) if windows.is_cuda else gradients
    optimizer, losses = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True), []
    picks = torch.randint(len(seen), (size.steps, size.batch), generator=torch.Generator().manual_seed(seed))
    for done, pick in enumerate(picks.to(windows.device)):
        share = (done + 1) / size.steps
        optimizer.param_groups[0]["lr"] = 2e-3 * min(10 * share, 0.55 + 0.45 * math.cos(math.pi * share))
        batch.copy_(seen[pick])
        losses.append(step().clone())
        optimizer.step()
    with torch.no_grad():
        return torch.stack(losses).cpu(), torch.stack([*map(model, held_out.split(size.batch))]).mean().item()


def compare_losses(recipes: list[str], size: Size, seeds: list[int]) -> None:
    windows = read_windows(size).to("cuda" if torch.cuda.is_available() else "cpu")
    print(f"{size} on {torch.cuda.get_device_name() if windows.is_cuda else 'the CPU'}, seeds {seeds}")
    print("Mean loss in nats a byte in each tenth of the steps, held out, and its gap to bf16 (by seed)\n")
    baseline = None
    for recipe in ("bf16", *recipes):
        curves, ends = zip(*(train(recipe, size, windows, seed) for seed in seeds), strict=True)
        held_out = torch.tensor(ends)
        baseline = held_out if baseline is None else baseline
        curve = " ".join(f"{part.mean():.3f}" for part in torch.stack(curves).tensor_split(POINTS, 1))
        gaps = held_out / baseline - 1
        each = " ".join(f"{gap:+.2%}" for gap in gaps)
        print(f"{recipe:8}{curve} | {held_out.mean():.4f} {gaps.mean():+.2%} ({each})", flush=True)


class Mlp(nn.Module):
    """Of Llama-3-8B's sizes."""

    def __init__(self, width: int = 4096, inner: int = 14336) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(width, inner, bias=False), nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(functional.silu(self.gate(x)) * self.up(x))


def warm_step(name: str, compiled: bool) -> Callable[[], object]:
    """The MLP's forward and backward pass on TIMED_TOKENS, after a first run."""
    with torch.device("cuda"):
        mlp = Mlp().bfloat16()
        x = torch.randn(TIMED_TOKENS, mlp.up.in_features, dtype=torch.bfloat16, requires_grad=True)
    if name == "torchao":
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(mlp)
    elif name != "bf16":
        qdsl.nn.swap(mlp, qdsl.nn.recipe(name))
    forward, gradient = torch.compile(mlp) if compiled else mlp, torch.randn_like(x)

    def step() -> object:
        return torch.autograd.grad(forward(x), [x, *mlp.parameters()], gradient)

    step()
    return step


def step_ms(step: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(TIMED_STEPS):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / TIMED_STEPS * 1e3


def compare_times(steps: dict[tuple[str, bool], Callable[[], object]]) -> None:
    """The steps take turns, in a new order each round.

    A GPU at its power limit lowers its clock, so each first runs until that follows from its own load.
    """
    times, random = {key: [] for key in steps}, Random(0)
    for _ in range(TIMED_ROUNDS):
        for key in random.sample(list(steps), len(steps)):
            step_ms(steps[key])
            times[key].append(step_ms(steps[key]))
    print(f"\nForward and backward of a gated MLP on {TIMED_TOKENS} tokens, median ms, eager and compiled")
    for name in TIMED:
        print(
            f"{name:8}", *(f"{statistics.median(times[name, compiled]):6.2f}" for compiled in (False, True))
        )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a model small enough for a CPU")
    parser.add_argument("--recipes", nargs="+", default=["hybrid", "mxfp8", "nvfp4"], help="beside bf16")
    parser.add_argument("--seeds", "--seed", type=int, nargs="+", help="default: 0 1 2, or 0 with --tiny")
    options = parser.parse_args(arguments)
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("there is no GPU; pass --tiny to run on the CPU")
    try:
        for name in options.recipes:
            qdsl.nn.recipe(name)
    except qdsl.QdslError as error:
        parser.error(str(error))
    if options.tiny:
        compare_losses(options.recipes, TINY, options.seeds or [0])
    else:
        compare_losses(options.recipes, SMALL, options.seeds or [0, 1, 2])
        compare_times({key: warm_step(*key) for key in product(TIMED, (False, True))})


if __name__ == "__main__":
    main()
