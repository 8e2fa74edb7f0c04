"""`flashinfer.quantization`."""
