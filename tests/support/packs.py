"""Small packs for tests. Their cubins are random bytes, which serves for all but loading."""

import json
import multiprocessing
import random
import traceback
from dataclasses import dataclass
from pathlib import Path

from cubin_loader import Gpu
from kernel_manifest import read_manifest
from kernel_manifest.source_layout import blob_file, compress, digest

ROOT = Path(__file__).parents[2]


def entry(name="k", **changes):
    return {
        "name": name,
        "op": "op",
        "symbol": "kernel",
        "signature": "plain",
        "target": "sm_90",
        "toolkit": "13.0",
        "sha256": digest(name.encode()),
        "size": 1,
        "launch": {"block": [128, 1, 1]},
    } | changes


def document(*kernels, **changes):
    return {
        "schema_version": 1,
        "name": "toy",
        "version": "1.0",
        "signatures": {"plain": [{"name": "n", "type": "i32"}]},
        "kernels": list(kernels),
    } | changes


def manifest(*kernels, **changes):
    return read_manifest(json.dumps(document(*kernels, **changes)).encode())


@dataclass
class Toy:
    path: Path
    cubins: dict

    @property
    def folder(self):
        return self.path.parent

    def url(self, mirror):
        return f"{mirror.url}/{self.path.name}#sha256={digest(self.path.read_bytes())}"

    def blob(self, name="k0"):
        return blob_file(digest(self.cubins[name]))

    def cached(self, cache, name="k0"):
        return cache / "v1" / "cubins" / f"{digest(self.cubins[name])}.cubin"


def write_toy(folder, targets=("sm_90",), size=3000, version="1.0", seed=0, name="toy"):
    """One kernel for each of `targets`, named k0, k1 and so on."""
    draw = random.Random(seed)
    cubins = {f"k{index}": draw.randbytes(size) for index in range(len(targets))}
    (folder / "blobs").mkdir(parents=True, exist_ok=True)
    kernels = []
    for (kernel, cubin), target in zip(cubins.items(), targets, strict=True):
        (folder / blob_file(digest(cubin))).write_bytes(compress(cubin))
        kernels.append(entry(kernel, target=target, sha256=digest(cubin), size=size))
    path = folder / f"{name}-{version}.json"
    path.write_text(json.dumps(document(*kernels, name=name, version=version)))
    return Toy(path, cubins)


def in_a_child(work):
    """Runs `work` in a forked process, and fails with its traceback."""
    fork = multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe()

    def report():
        try:
            work()
            theirs.send("")
        except BaseException:
            theirs.send(traceback.format_exc())

    (process := fork.Process(target=report, daemon=True)).start()
    fault = ours.recv() if ours.poll(120) else "the child gave no answer"
    process.kill()
    process.join()
    assert not fault, fault


def get(pack, name="k0"):
    return pack.select("op", device=Gpu("9.0"), name=name).fetch()
