"""A Hugging Face folder: its configuration, and slices of its tensors."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kernel_manifest.errors import CubinLoaderError

_INDEX = "model.safetensors.index.json"
_TYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}


class CheckpointError(CubinLoaderError):
    """A checkpoint lacks something, or is in a form that cannot be read without guessing."""


def no_kernel(subject: str, missing: str) -> CheckpointError:
    return CheckpointError(
        f"{subject}, and there is no kernel for {missing}. docs/checkpoints.md lists what runs"
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(
            f"cannot read {path}: {error.strerror}. Give the folder of a downloaded checkpoint"
        ) from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise CheckpointError(f"{path} is not a JSON object")
    return found


class Tensors:
    """With an index, a shard is opened only when one of its tensors is read."""

    def __init__(self, folder: Path, *, headers_only: bool = False) -> None:
        # torch maps a file for writing, which Linux refuses for one larger than the memory.
        self._folder, self._framework = folder, "numpy" if headers_only else "pt"
        self._opened: dict[str, Any] = {}
        self.seen = set[str]()  # the tensors whose header or values were asked for
        if (folder / _INDEX).exists():
            self.names: dict[str, str] = read_json(folder / _INDEX).get("weight_map", {})
        else:
            files = sorted(path.name for path in folder.glob("*.safetensors"))
            self.names = {name: file for file in files for name in list(self._open(file).keys())}
        if not isinstance(self.names, dict) or not self.names:
            raise CheckpointError(f"{folder} has no tensors in .safetensors files")

    def find(self, module: str, endings: str) -> str:
        """The first of `a|b` that the module has, or else the name for an error to give.

        A parameter that is not in a module of its own has `_` for the dot, and no `.weight`.
        """
        names = []
        for ending in endings.split("|"):
            names.append(f"{module}.{ending}")
            names += [f"{module}_{end}" for end in (ending, ending.removeprefix("weight_"))]
            names += [module] * (ending == "weight")
        bare = module in self.names or f"{module}_blocks" in self.names
        return next((name for name in names if name in self.names), names[bare])

    def shape(self, name: str) -> list[int]:
        return list(self._slices(name).get_shape())

    def dtype(self, name: str) -> torch.dtype:
        if (stored := self._slices(name).get_dtype()) not in _TYPES:
            raise no_kernel(f"{name} is {stored}", "that type")
        return _TYPES[stored]

    def check_shape(self, name: str, shape: Sequence[int]) -> None:
        if (actual := self.shape(name)) != list(shape):
            raise CheckpointError(f"{name} is {actual}, and config.json implies {list(shape)}")

    def read(self, name: str, *index: int | slice) -> Tensor:
        """It may be a view of the mapped file."""
        tensor: Tensor = self._slices(name)[index or ...]
        return tensor

    def close(self) -> None:
        """Unmaps the shards, whose pages would otherwise stay in this process."""
        self._opened.clear()

    def _slices(self, name: str) -> Any:
        if name not in self.names:
            raise CheckpointError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        self.seen.add(name)
        try:
            return self._open(self.names[name]).get_slice(name)
        except SafetensorError:
            raise CheckpointError(
                f"{self.names[name]} lacks {name}, which {_INDEX} lists"
            ) from None

    def _open(self, file: str) -> Any:
        if file not in self._opened:
            path = self._folder / Path(str(file)).name
            try:
                self._opened[file] = safe_open(path, self._framework)
            except (OSError, SafetensorError) as error:
                raise CheckpointError(f"cannot read {path} ({error}); download it again") from None
            except RuntimeError as error:
                raise CheckpointError(
                    f"cannot map {path} ({error}); add memory or swap, or save smaller shards"
                ) from None
        return self._opened[file]
