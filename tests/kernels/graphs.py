import torch


def captured(function):
    """A CUDA graph of `function`, warmed up on the capture's own stream, and what the capture returned."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        result = function()
    return graph, result
