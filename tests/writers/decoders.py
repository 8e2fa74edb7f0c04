"""What ModelOpt's own classes make of the tensors that it exports."""

import torch
from modelopt.torch.quantization import qtensor


def modelopt_weight(tensors, name, shape):
    """`name` is a Linear's weight, or a fused parameter of shape [experts, k, n]."""
    data, stem = tensors[name], name if name.endswith(".weight") else f"{name}_weight"
    scale, overall = (tensors.get(f"{stem}_{end}") for end in ("scale", "scale_2"))
    if scale is None:
        return data.float()
    if data.ndim == 2:
        return _matrix(data, scale, overall, shape)
    scales = scale.mT if scale.ndim == 3 else scale.expand(len(data))
    each = zip(data.mT.contiguous(), scales.contiguous(), strict=True)
    return torch.stack([_matrix(*parts, overall, shape[:0:-1]).T for parts in each])


def _matrix(data, scale, overall, shape):
    if overall is not None:
        kind, more = qtensor.NVFP4QTensor, {"double_scale": overall, "block_sizes": {-1: 16}}
    elif scale.dtype == torch.uint8:
        kind = qtensor.MXFP4QTensor if data.dtype == torch.uint8 else qtensor.MXFP8QTensor
        more = {"block_sizes": {-1: 32}}
    elif scale.ndim == 4:
        kind, more = qtensor.FP8QTensor, {"block_sizes": {-2: 128, -1: 128}}
        scale = scale[:, 0, :, 0]
    else:
        kind = qtensor.INT8QTensor if data.dtype == torch.int8 else qtensor.FP8QTensor
        scale, more = scale.reshape(-1, 1), {}
    return kind(torch.Size(shape), torch.float32, data).dequantize(scale=scale, **more).view(shape)
