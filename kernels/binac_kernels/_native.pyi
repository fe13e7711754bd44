from typing import Any

import torch

class PackedWeight:
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def dtype(self) -> torch.dtype: ...

class PackedLora: ...
class PackedLayer: ...

def __getattr__(name: str) -> Any: ...  # the functions, which cpu.py and forest.py give their types
