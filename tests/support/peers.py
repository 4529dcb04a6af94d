"""The tensors in tests/data/peers, which other programs were given and gave back."""

import ast
from pathlib import Path

import numpy as np
import torch

FOLDER = Path(__file__).parents[1] / "data" / "peers"


def recorded(name):
    with np.load(FOLDER / f"{name}.npz") as file:
        return {
            key: torch.from_numpy(file[key]).view(getattr(torch, dtype.removeprefix("torch."))).view(shape)
            for key, (dtype, shape) in ast.literal_eval(str(file["dtypes_and_shapes"])).items()
        }
