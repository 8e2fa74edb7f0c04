"""Unpacks one matrix's codes and zero points from the words that writers keep them in."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cubin_loader.moe.checkpoint.schemes.base import Scheme
from cubin_loader.moe.formats.four_bit import bytes_of
from cubin_loader.moe.formats.int4 import Int4
from cubin_loader.moe.formats.table import FORMATS


def codes(scheme: Scheme, stored: Tensor, rows: range) -> Tensor:
    """As `Quantized` has them. INT4 in int8 is in two's complement, one or two to a byte."""
    if scheme.format == "int4" and stored.dtype == torch.int8:
        signed = stored.view(torch.uint8)
        return (bytes_of(signed & 15) if scheme.per_element == 1 else signed) ^ Int4.foreign_flips
    if scheme.row_places:
        stored = bytes_of(_by_row(stored, rows, scheme.row_places))
    plain = stored.contiguous().view(FORMATS[scheme.format or ""].code_type)
    return plain ^ -128 if is_offset(scheme, stored) else plain


def is_offset(scheme: Scheme, stored: Tensor) -> bool:
    """INT8 in any type but its own is stored plus 128."""
    return scheme.format == "int8" and stored.dtype != torch.int8


def zero_points(scheme: Scheme, words: Tensor, rows: range) -> Tensor:
    """GPTQModel takes the ones off a whole word, so a zero point of 0 borrows from the next."""
    words = words + 0x11111111 if scheme.zeros_less_one else words
    return _by_row(words, rows, scheme.row_places or range(2 * words.itemsize))


def _by_row(words: Tensor, rows: range, places: Sequence[int]) -> Tensor:
    """From the words that hold these rows, one in each of `places`."""
    nibbles = torch.stack([(words >> 4 * place & 15).to(torch.uint8) for place in places], 1)
    return nibbles.flatten(0, 1).narrow(0, rows.start % len(places), len(rows))
