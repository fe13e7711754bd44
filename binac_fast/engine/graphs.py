"""Recording a call in a CUDA graph."""

import gc
from collections.abc import Callable
from typing import Any

import torch


def captured(call: Callable[[], object], pool: Any, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    """The call runs once before, since a capture may neither compile kernels nor make the stream's cuBLAS workspace."""
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    torch.cuda.current_stream().wait_stream(stream)
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # to destroy an old graph now would void the capture
    try:
        # After a void capture torch stays on its stream, hence the first. The mode lets NCCL's watchdog poll.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            call()
    finally:
        if collecting:
            gc.enable()
    return graph
