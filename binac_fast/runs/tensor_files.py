"""Tensors in safetensors files."""

from pathlib import Path

from safetensors.torch import load_file, save
from torch import Tensor

from binac_fast.runs.disk import reading, write_bytes


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    write_bytes(path, save({name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}, {"format": "pt"}))


def read_tensors(path: Path) -> dict[str, Tensor]:
    with reading(path):
        return load_file(path)
