"""The loader's torch operators. Import this before loading a graph that launches kernels."""

from cubin_loader.runtime.operator import define

__all__ = ["define"]
