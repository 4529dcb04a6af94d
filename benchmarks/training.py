"""Train one small transformer in bf16 and in quantized recipes, from the same seed, and compare the losses.

python benchmarks/training.py            # on a GPU, in under a minute
python benchmarks/training.py --tiny     # anywhere, to see that it runs
"""

import argparse
import math
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import qdsl.nn

BYTES, HEAD_WIDTH, POINTS, HELD_OUT_BATCHES = 256, 32, 10, 8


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


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a model small enough for a CPU")
    parser.add_argument("--recipes", nargs="+", default=["hybrid", "mxfp8"], help="to compare with bf16")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("there is no GPU; pass --tiny to run on the CPU")
    try:
        for name in options.recipes:
            qdsl.nn.recipe(name)
    except qdsl.QdslError as error:
        parser.error(str(error))
    size = TINY if options.tiny else SMALL
    windows = read_windows(size).to("cuda" if torch.cuda.is_available() else "cpu")
    print(f"{size} on {torch.cuda.get_device_name() if windows.is_cuda else 'the CPU'}")
    print("Mean loss in nats a byte over each tenth of the steps, then held out, and its gap to bf16\n")
    baseline = None
    for recipe in ("bf16", *options.recipes):
        start = time.perf_counter()
        losses, held_out = train(recipe, size, windows, options.seed)
        baseline = baseline or held_out
        curve = " ".join(f"{part.mean():.3f}" for part in losses.tensor_split(POINTS))
        gap, seconds = held_out / baseline - 1, time.perf_counter() - start
        print(f"{recipe:8}{curve} | {held_out:.4f} {gap:+.2%} ({seconds:.1f} s)", flush=True)


if __name__ == "__main__":
    main()
