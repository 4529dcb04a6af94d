"""Inputs and comparisons."""

import torch


def normal(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def stored(q):
    return {name: q.tobytes(name) for name in q}


def bits(tensor):
    """Compares NaN and -0 as what they are."""
    return tensor.dtype, tensor.shape, tensor.detach().cpu().reshape(-1).view(torch.uint8).tolist()


def as_bytes(data, skew=0):
    """A uint8 tensor of the bytes, which starts `skew` bytes into its storage."""
    return torch.frombuffer(bytearray(bytes(skew) + data), dtype=torch.uint8).clone()[skew:]
