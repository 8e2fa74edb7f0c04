"""A version 2 manifest and its pack.toml keep opening. It has a compiler's layout, and PTX."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from cubin_loader import Gpu, NoKernelError, open_pack
from cubin_loader.build import builder

STORED = Path(__file__).parents[1] / "stored/2/manifest"


def test_it_is_as_new_as_its_sources():
    assert builder.check(STORED, STORED).schema_version == 2


@pytest.mark.nvcc
def test_its_recipe_builds(tmp_path):
    stored = open_pack(STORED / "stated-1.0.json").manifest
    assert builder.build(STORED, tmp_path).manifest.signatures == stored.signatures


@pytest.mark.hopper
@pytest.mark.parametrize("target", ["sm_90", "compute_80"])
def test_both_forms_run(target):
    x = torch.arange(64.0, device="cuda")
    kernel = open_pack(STORED / "stated-1.0.json").select("scale", target=target)
    kernel.launch(x, {"mode": "second", "by": [2, 3], "bias": None}, grid=1)
    assert x.tolist() == list(range(0, 192, 3))


def test_ptx_is_the_last_resort(run):
    manifest = STORED / "stated-1.0.json"
    pack = open_pack(manifest)
    assert run("validate", manifest).code == 0
    assert [k.entry.target for k in pack.candidates("scale", device=Gpu("9.0"))] == ["sm_90"]
    assert "last_resort" in str(pack.explain("scale", device=Gpu("9.0")))
    newer = pack.select("scale", device=Gpu("12.0", "13.0"))
    assert f".entry {newer.entry.symbol}(".encode() in newer.fetch()
    assert (
        "PTX, as the last resort" in run("explain", manifest, "--op", "scale", "--gpu", "12.0").out
    )
    for gpu, words in (Gpu("12.0", "12.9"), "driver is too old"), (Gpu("7.5"), "no cubin"):
        with pytest.raises(NoKernelError, match=words):
            pack.select("scale", device=gpu)
    [_, options] = pack.manifest.signatures[newer.entry.signature]
    assert [(f.name, f.offset) for f in options.fields] == [("mode", 0), ("by", 4), ("bias", 16)]


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"target": "sm_80"}, "built for compute_80"), ({"symbol": "x"}, "only: _Z")],
)
def test_ptx_is_held_against_its_entry(tmp_path, run, changes, words):
    folder = shutil.copytree(STORED, tmp_path / "copy")
    document = json.loads((manifest := folder / "stated-1.0.json").read_text())
    document["kernels"][1] |= changes
    manifest.write_text(json.dumps(document))
    assert words in run("validate", manifest).out
