"""Launchers of the Triton tree attention kernels."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from binac_kernels.attention.blocks_triton import common_arguments, strided
from binac_kernels.attention.layout import TILE_ROWS, TreeLayout
from binac_kernels.attention.tiles import Tile, chip, tile_for
from binac_kernels.attention.tree_keys_triton import SUM_ROWS, dkv_kernel, sum_pieces_kernel
from binac_kernels.attention.tree_queries_triton import queries_kernel


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    context: tuple[Tensor, Tensor] | None,
    layout: TreeLayout,
    scale: float,
    softcap: float | None,
    window: int | None,
    backend: str = "triton",
) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    if len(q):
        shared = _shared_arguments(q, k, v, lse, layout, scale, softcap, window)
        no_gradient = dict.fromkeys(["d_out_ptr", "delta_ptr", "dq_ptr", "scale"])
        tile = tile_for("forward", backend, q, q.shape[2])
        with torch.cuda.device_of(q):
            _over_queries(shared | no_gradient | {"out_ptr": out}, context, layout, tile)
    return out, lse


def backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    context: tuple[Tensor, Tensor] | None,
    layout: TreeLayout,
    scale: float,
    softcap: float | None,
    window: int | None,
    backend: str = "triton",
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    if len(q):
        shared = _shared_arguments(q, k, v, lse, layout, scale, softcap, window)
        shared |= {"d_out_ptr": d_out.contiguous(), "delta_ptr": torch.empty_like(lse)}
        dq_tile, dkv_tile = (tile_for(kernel, backend, q, q.shape[2]) for kernel in ("dq", "dkv"))
        with torch.cuda.device_of(q):
            _over_queries(shared | {"out_ptr": out, "dq_ptr": dq, "scale": scale}, context, layout, dq_tile)
            _over_keys(shared, dk, dv, layout, scale, dkv_tile)
    return dq, dk, dv


def _shared_arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lse: Tensor,
    layout: TreeLayout,
    scale: float,
    softcap: float | None,
    window: int | None,
) -> dict[str, Any]:
    return {
        **strided("q", q),
        **strided("k", k),
        **strided("v", v),
        **common_arguments(q, k, scale, softcap, window),
        "lse_ptr": lse,
        "positions_ptr": layout.positions,
        "ends_ptr": layout.ends,
        "TILE": TILE_ROWS,
        # Before Hopper, a branch between two products makes the compiler pass the scores through shared memory.
        "ALWAYS_MASK": not chip(q.device).is_hopper,
    }


def _over_queries(
    arguments: dict[str, Any], context: tuple[Tensor, Tensor] | None, layout: TreeLayout, tile: Tile
) -> None:
    k_cache, v_cache = context or (None, None)
    blocks = len(layout.query_tiles) * (TILE_ROWS * arguments["GROUP"] // tile.held)
    queries_kernel[(blocks * arguments["KV_HEADS"],)](
        tiles_ptr=layout.query_tiles,
        path_starts_ptr=layout.path_starts,
        path_addresses_ptr=layout.path_addresses,
        path_ends_ptr=layout.path_ends,
        **strided("k_cache", k_cache),
        **strided("v_cache", v_cache),
        ALIGN=_alignment(arguments["k_ptr"], arguments["v_ptr"], *(context or ())),
        **arguments,
        **tile.arguments("BLOCK_M", "BLOCK_N"),
    )


def _alignment(*tensors: Tensor) -> int:
    """The power of two, up to 16, that divides the address of every head of every row."""
    strides = (stride * x.element_size() for x in tensors for stride in x.stride()[:2])
    return math.gcd(16, *(x.data_ptr() for x in tensors), *strides)


def _over_keys(arguments: dict[str, Any], dk: Tensor, dv: Tensor, layout: TreeLayout, scale: float, tile: Tile) -> None:
    rows, heads, size = dk.shape
    key_tiles, programs_a_piece = len(layout.key_work) - 1, heads * (TILE_ROWS // tile.held)
    # With this many more pieces than tiles, no program has over half of a multiprocessor's share of the work.
    extra = triton.cdiv(2 * chip(dk.device).multiprocessors, programs_a_piece)
    k_pieces, v_pieces = dk.new_empty(2, (key_tiles + extra) * TILE_ROWS, heads, size, dtype=torch.float32)
    split = {"work_ptr": layout.key_work, "rows": rows, "extra": extra}
    for k_target, v_target in [(k_pieces, None), (None, v_pieces)] if tile.apart else [(k_pieces, v_pieces)]:
        dkv_kernel[((key_tiles + extra) * programs_a_piece,)](
            k_pieces_ptr=k_target, v_pieces_ptr=v_target, **split, **arguments, **tile.arguments("BLOCK_N", "BLOCK_M")
        )
    sum_pieces_kernel[(triton.cdiv(rows * heads, SUM_ROWS.value),)](
        k_pieces,
        v_pieces,
        dk,
        dv,
        scale,
        **split,
        **{name: arguments[name] for name in ("KV_HEADS", "SIZE", "BLOCK_D", "TILE")},
    )
