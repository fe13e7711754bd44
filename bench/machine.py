"""What the device is, and the floors that its measured GEMM rate and memory bandwidth set."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version

import torch
from cpuinfo import get_cpu_info

from bench.floors import Work
from bench.sheet import Figure, Sheet
from bench.timing import Stopwatch
from bench.workloads import Workload
from binac_fast.model.families import ModelSpec
from binac_kernels import cpu

PACKAGES = ("binac-fast", "torch", "transformers", "peft", "trl", "liger-kernel")
GPU_PACKAGES = ("triton", "flash-attn", "vllm")


def describe_machine(work: Workload) -> dict[str, str]:
    """Ratios depend on the chip, the instruction set and the threads, so together they are a CPU's kind."""
    if work.cuda:
        kind = torch.cuda.get_device_name()
    else:
        kind = f"{get_cpu_info().get('brand_raw')}, {cpu.instruction_sets()[0]}, {torch.get_num_threads()} threads"
    found = []
    for package in PACKAGES + GPU_PACKAGES * work.cuda:
        try:
            found.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            continue
    return {"kind": kind, "versions": ", ".join(found)}


def gemm_rate(sheet: Sheet) -> float:
    """FLOP/s of the fastest GEMM here, ours included: having a better GEMM cannot beat a floor."""
    work = sheet.work
    a, b, out = torch.randn(3, work.probe, work.probe, device=work.device, dtype=work.dtype)
    gemms: dict[str, Callable[[], object]] = {"torch.mm": partial(torch.mm, a, b.T, out=out)}
    if not work.cuda:
        gemms["cpu.matmul"] = partial(cpu.matmul, a, b.T, out.float())
        gemms["cpu.linear"] = partial(cpu.linear, a, cpu.pack_weight(b.bfloat16()))
    rates = {name: 2 * work.probe**3 / _probe(work, gemm) for name, gemm in gemms.items()}
    sheet.note("GFLOP/s: " + ", ".join(f"`{name}` {rate / 1e9:,.0f}" for name, rate in rates.items()))
    return max(rates.values())


def bandwidth(sheet: Sheet) -> float:
    """Bytes a second, from the best of a reduction, a matrix-vector product and a copy."""
    work = sheet.work
    data = torch.ones(2, 16 * work.probe, work.probe // 2, device=work.device)  # far larger than any cache
    streams = data.sum, partial(torch.mv, data.flatten(0, 1), data[0, 0]), partial(data[0].copy_, data[1])
    rate = data.nbytes / min(_probe(work, stream) for stream in streams)
    sheet.note(f"memory: {rate / 1e9:,.0f} GB/s")
    return rate


def _probe(work: Workload, function: Callable[[], object]) -> float:
    return Stopwatch(replace(work, seconds=min(1.0, work.seconds)), function).start().repeat().seconds


def rollout_floor(sheet: Sheet, spec: ModelSpec, prompt_tokens: int, *, update: bool) -> Figure:
    """Prefill at the GEMM rate, decode at that or the bandwidth, and for a GRPO step two more passes."""
    sizes, work, rate = sheet.work.rollouts, Work(spec), gemm_rate(sheet)
    prompts, replies = work.context_flops(prompt_tokens) / rate, work.reply_flops(sizes.rows * sizes.reply) / rate
    reading = work.decode_bytes(sizes, prompt_tokens, sheet.work.dtype.itemsize) / bandwidth(sheet)
    return sheet.enter("floor", prompts + max(replies, reading) + (2 * (prompts + replies) if update else 0))
