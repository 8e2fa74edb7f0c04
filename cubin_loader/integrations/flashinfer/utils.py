"""The MoE helpers of `flashinfer.utils`."""

from cubin_loader.integrations.flashinfer.shuffling import (
    get_shuffle_matrix_a_row_indices,
    get_shuffle_matrix_sf_a_row_indices,
)

__all__ = ["get_shuffle_matrix_a_row_indices", "get_shuffle_matrix_sf_a_row_indices"]
