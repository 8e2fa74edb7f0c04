"""The orders in which FlashInfer's kernels want their weights, and the way back from them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

BLOCK_BYTES = 128  # of K, in the BlockMajorK layout


def row_order(rows: int, epilogue_tile_m: int | None, gated: bool) -> Tensor:
    """For each stored row, the plain row that it holds."""
    order = torch.arange(rows)
    if gated:
        order = order.view(2, -1).T.flatten()
    if epilogue_tile_m is None:
        return order
    block = 32 if epilogue_tile_m % 128 == 0 else 16
    if rows % block:
        raise ValueError(f"shuffled weights need a multiple of {block} rows, not {rows}")
    return order.view(-1, 8, block // 8).mT.flatten()


def take_rows(tensor: Tensor, order: Tensor, axis: int = 0) -> Tensor:
    bits = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    return bits.index_select(axis, order.to(tensor.device)).view(tensor.dtype)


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
    """Each matrix in padded tiles of 128 rows by 4 columns, all in one dimension."""
    rows, columns = unswizzled_sf.shape[-2:]
    padded = functional.pad(unswizzled_sf, (0, -columns % 4, 0, -rows % 128))
    tiles = padded.reshape(-1, 4, 32, padded.shape[-1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()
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
