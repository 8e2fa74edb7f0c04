"""Packs the peers' files for PYTHONPATH, with none of their dependencies. It needs PyPI."""

import argparse
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from fnmatch import fnmatch
from pathlib import Path

VLLM, LAYERS = "vllm==0.33.0", "vllm/model_executor/layers"
WITHIN_VLLM = "vllm/third_party/"
PARTS = {
    "vllm": (
        VLLM,
        "vllm/_moe_C_stable_libtorch.abi3.so",
        "vllm/scalar_type.py",
        f"{LAYERS}/fused_moe/*.py",
        f"{LAYERS}/fused_moe/configs/*NVIDIA_H[12]00*",
        f"{LAYERS}/quantization/utils/fp8_utils.py",
    ),
    "deepgemm": (VLLM, f"{WITHIN_VLLM}deep_gemm/*"),
    "humming": ("humming-kernels==0.1.21.post1", "humming/*"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path, help="a .tar.xz")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    options = parser.parse_args()
    releases = {PARTS[part][0] for part in options.parts}
    kept = [pattern for part in options.parts for pattern in PARTS[part][1:]]
    with (
        tempfile.TemporaryDirectory() as folder,
        tarfile.open(options.target, "w:xz", preset=3) as archive,
    ):
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
        subprocess.run([*download, "--only-binary=:all:", *releases], check=True)
        for path in sorted(Path(folder).glob("*.whl")):
            with zipfile.ZipFile(path) as wheel:
                for file in wheel.infolist():
                    if not file.is_dir() and any(fnmatch(file.filename, k) for k in kept):
                        # Its time stays 0, since Humming's cache goes by its headers' times.
                        member = tarfile.TarInfo(file.filename.removeprefix(WITHIN_VLLM))
                        member.size, member.mode = file.file_size, 0o755  # Humming has a program
                        archive.addfile(member, wheel.open(file))


if __name__ == "__main__":
    main()
