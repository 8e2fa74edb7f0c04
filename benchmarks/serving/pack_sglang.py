"""Packs SGLang for a Hopper host that has torch 2.11 and no network. It needs PyPI and nvcc 13.

Run it with Python 3.12 and that host's packages, as docs/sglang.md lists them; it needs no GPU. On
the host, unpack the archive and source its `activate`.

SGLang's Python files are unchanged. Left out are FlashAttention 3, DeepGEMM, DeepEP, CuTe DSL, all
FlashInfer's kernels but its norms, and what only the HTTP server or other GPUs need.
"""

import argparse
import lzma
import os
import struct
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

# SGLang cannot be imported with transformers 5.17. The last line is what cubin-loader adds.
WHEELS = """
    sglang==0.5.17 sglang-kernel==0.4.5 flashinfer-python==0.6.15.post1 apache-tvm-ffi==0.1.11
    transformers==5.12.1 tokenizers==0.22.2
    annotated-types==0.9.0 asttokens==3.0.2 compressed-tensors==0.17.0 dill==0.4.1 distro==1.9.0
    executing==2.3.0 fastapi==0.136.3 gguf==0.19.0 ipython==9.19.1 ipython-pygments-lexers==1.2.0
    jiter==0.21.0 loguru==0.8.0 openai==2.6.1 orjson==3.13.0 partial-json-parser==0.2.1.1.post7
    prompt-toolkit==3.0.53 pure-eval==0.2.4 pybase64==1.6.0 pydantic==2.14.4 pydantic-core==2.50.5
    pyzmq==27.3.0 setproctitle==1.3.8 sniffio==1.3.1 stack-data==0.6.3 starlette==1.11.2
    traitlets==5.16.1 typing-inspection==0.4.5 uvicorn==0.58.0 wcwidth==0.9.6 xgrammar==0.2.1
    msgspec==0.23.0 platformdirs==4.16.0 pyelftools==0.33 tomli-w==1.2.0
"""
KERNELS = "sgl_kernel/sm90/common_ops.abi3.so"
NORMS = "flashinfer/data/aot/norm/norm.so"
WITH_SYMBOLS = ("xgrammar/libxgrammar_bindings.so", "tokenizers/tokenizers.abi3.so")
DROPPED = (
    "*.a",
    "*.dist-info/sboms/*",
    "bin/*",
    "compressed_tensors/*.safetensors",
    "flashinfer/data/*",
    "sgl_kernel/*.so",
    "sglang/*.so",
    "sglang/multimodal_gen/*",
    "sglang/test/*",
)
ACTIVATE = """\
sglang_pack=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
export PYTHONPATH=$sglang_pack${PYTHONPATH:+:$PYTHONPATH} TVM_FFI_CACHE_DIR=$sglang_pack/jit
"""

FATBIN_MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)
PTX, CUBIN, HOPPER = 1, 2, 90


class Image(NamedTuple):
    """One architecture's code in a fat binary."""

    kind: int
    arch: int
    start: int
    size: int


def fat_binaries(library: bytes) -> Iterator[list[Image]]:
    at = 0
    while (at := library.find(FATBIN_MAGIC, at)) >= 0:
        end = at + 16 + struct.unpack_from("<Q", library, at + 8)[0]
        at += 16
        images = []
        while at < end:
            kind, header, size, arch = struct.unpack_from("<H2xIQ12xI", library, at)
            images.append(Image(kind, arch, at + header, size))
            at += header + size
        yield images


def hopper_only(library: bytes) -> bytes:
    """Zeroes the device code that a Hopper never loads. No byte moves."""
    result = bytearray(library)
    for images in fat_binaries(library):
        native = [i for i in images if i.kind == CUBIN and i.arch == HOPPER]
        portable = [i for i in images if i.kind == PTX and i.arch <= HOPPER]
        for image in set(images) - set(native or portable):
            result[image.start : image.start + image.size] = bytes(image.size)
    return bytes(result)


def files_of(folder: Path) -> dict[str, Path]:
    return {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}


def prebuild(folder: Path, *arguments: object) -> None:
    command = [sys.executable, "-B", Path(__file__).with_name("sglang_prebuild.py"), *arguments]
    subprocess.run(
        list(map(str, command)), env=os.environ | {"PYTHONPATH": str(folder)}, check=True
    )


def fill(folder: Path) -> None:
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
    subprocess.run([*install, "--only-binary=:all:", "-t", folder, *WHEELS.split()], check=True)
    prebuild(folder, "flashinfer", folder / NORMS)
    for name, path in files_of(folder).items():
        if name not in (KERNELS, NORMS) and any(fnmatch(name, each) for each in DROPPED):
            path.unlink()
    subprocess.run(["strip", *WITH_SYMBOLS], cwd=folder, check=True)
    (folder / KERNELS).write_bytes(hopper_only((folder / KERNELS).read_bytes()))
    prebuild(folder, "sglang", folder / "jit")  # last, to show that the host could compile others
    (folder / "activate").write_text(ACTIVATE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path, help="a .tar.xz, or a .tar for a quick trial")
    target: Path = parser.parse_args().target
    if sys.version_info[:2] != (3, 12):
        parser.error("it packs for the Python that runs it, so run it with Python 3.12")
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": 64 << 20}]
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder))
        files, packed = files_of(Path(folder)), target.suffix == ".xz"
        with (
            lzma.open(target, "wb", filters=filters) if packed else target.open("wb") as stream,
            tarfile.open(fileobj=stream, mode="w", format=tarfile.GNU_FORMAT) as archive,
        ):
            for name in sorted(files, key=lambda name: (Path(name).suffix, name)):
                archive.add(files[name], name)
    print(f"{target}: {len(files)} files, {target.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
