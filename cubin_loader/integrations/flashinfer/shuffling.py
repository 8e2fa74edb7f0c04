"""The orders in which FlashInfer's kernels want their weights."""

from typing import Any

import torch
from torch import Tensor

from cubin_loader.moe.formats import foreign
from cubin_loader.moe.formats.foreign import take_rows
from cubin_loader.moe.formats.states import swizzled


def row_order(rows: int, epilogue_tile_m: int | None, gated: bool) -> Tensor:
    shuffle = 0 if epilogue_tile_m is None else 32 if epilogue_tile_m % 128 == 0 else 16
    return foreign.row_order(rows, shuffle, gated)


def get_reorder_rows_for_gated_act_gemm_row_indices(x: Tensor) -> Tensor:
    return row_order(len(x), None, True)


def get_shuffle_matrix_a_row_indices(input_tensor: Tensor, epilogue_tile_m: int) -> Tensor:
    return row_order(len(input_tensor), epilogue_tile_m, False)


def get_shuffle_matrix_sf_a_row_indices(
    input_tensor: Tensor, epilogue_tile_m: int, num_elts_per_sf: int = 16
) -> Tensor:
    """The order is the same for every `num_elts_per_sf`."""
    return get_shuffle_matrix_a_row_indices(input_tensor, epilogue_tile_m)


def reorder_rows_for_gated_act_gemm(x: Tensor) -> Tensor:
    return take_rows(x, get_reorder_rows_for_gated_act_gemm_row_indices(x))


def shuffle_matrix_a(input_tensor: Tensor, epilogue_tile_m: int) -> Tensor:
    return take_rows(input_tensor, get_shuffle_matrix_a_row_indices(input_tensor, epilogue_tile_m))


def shuffle_matrix_sf_a(
    input_tensor: Tensor, epilogue_tile_m: int, num_elts_per_sf: int = 16
) -> Tensor:
    return block_scale_interleave(shuffle_matrix_a(input_tensor, epilogue_tile_m))


def convert_to_block_layout(input_tensor: Tensor, blockK: int) -> Tensor:
    return torch.unflatten(input_tensor, 1, (-1, blockK)).transpose(0, 1).contiguous()


def block_scale_interleave(unswizzled_sf: Tensor, *, out: Tensor | None = None) -> Tensor:
    tiles = swizzled(unswizzled_sf)
    return tiles if out is None else out.copy_(tiles)


nvfp4_block_scale_interleave = block_scale_interleave


def _maybe_get_cached_w3_w1_permute_indices(
    _cache_permute_indices: dict[Any, Tensor],
    dst_w3_w1_weight: Tensor,
    epilogue_tile_m: int,
    num_elts_per_sf: int | None = None,
    is_gated_act_gemm: bool = True,
) -> Tensor:
    key = (len(dst_w3_w1_weight), epilogue_tile_m, is_gated_act_gemm, dst_w3_w1_weight.device)
    if key not in _cache_permute_indices:
        _cache_permute_indices[key] = row_order(*key[:3]).to(key[3])
    return _cache_permute_indices[key]


def get_w2_permute_indices_with_cache(
    _cache_permute_indices: dict[Any, Tensor],
    dst_w2_weight: Tensor,
    epilogue_tile_m: int,
    num_elts_per_sf: int | None = None,
    is_gated_act_gemm: bool | None = None,
) -> Tensor:
    """The second weight has no gate, so the last two arguments change nothing."""
    cache = _cache_permute_indices
    return _maybe_get_cached_w3_w1_permute_indices(
        cache, dst_w2_weight, epilogue_tile_m, None, False
    )
