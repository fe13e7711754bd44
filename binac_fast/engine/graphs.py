"""Recording a call in a CUDA graph."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def captured(
    call: Callable[[], T], pool: Any = None, stream: torch.cuda.Stream | None = None
) -> tuple[torch.cuda.CUDAGraph, T]:
    """Return a graph of the call, and the call's result, whose tensors each replay writes again.

    The call runs once before, since a capture may neither compile kernels nor make the stream's cuBLAS workspace.
    """
    if stream is None:
        stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    torch.cuda.current_stream().wait_stream(stream)
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # if the collector destroyed an old graph now, the capture would fail
    try:
        # The outer context restores the stream, which torch's own does not after a failed capture.
        # The thread-local mode lets NCCL's watchdog thread go on polling.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            return graph, call()
    finally:
        if collecting:
            gc.enable()
