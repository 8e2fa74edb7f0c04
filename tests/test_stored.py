"""Files that users have stored keep opening. `stored/1` holds one of each format, at version 1.

Never write those files again: a new version gets a folder of its own. Their pack, `kept`, is one
kernel of the example pack.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from cubin_loader import Gpu, NoKernelError, TrustError, moe, open_pack
from cubin_loader.moe.call import Call
from cubin_loader.moe.pipelines import saved
from cubin_loader.moe.pipelines.request import Request
from cubin_loader.moe.testing.samples import random_experts
from kernel_manifest.source_layout import digest

H100 = Gpu("9.0", "13.0", name="NVIDIA H100 80GB HBM3")
CUBIN = "555e4707ae674bf0cd981f025082897ce406c7fc440dbdff823208ea45226b5c"
URL = "http://127.0.0.1:43189/kept-1.0.json"  # where the cache was filled from


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored") / "1", tmp_path / "copy"))
    monkeypatch.setenv("CUBIN_LOADER_OFFLINE", "1")


def cubin_of(pack, n=1024):
    return digest(pack.select("saxpy", device=H100, dtype="f32", n=n).fetch())


@pytest.mark.parametrize(
    ("location", "settings"),
    [
        ("./source", {}),
        ("./kept.bundle", {}),
        ("kept", {"cache": "imported"}),
        (URL, {"cache": "fetched"}),
    ],
)
def test_a_signed_pack(location, settings):
    pytest.importorskip("cryptography")
    assert cubin_of(open_pack(location, trust="signed", keys="key.pub.pem", **settings)) == CUBIN


def test_a_bundle_imports_with_its_qualified_record(run):
    assert run("bundle", "import", "kept.bundle").code == 0
    assert cubin_of(open_pack("kept")) == CUBIN
    [kernel] = json.loads(run("list", "kept", "--json").out)["kernels"]
    assert kernel["qualified_on"] == [H100.name]


def test_a_lock_file():
    assert cubin_of(open_pack("kept", lock="cubin-loader.lock", cache="fetched")) == CUBIN
    with pytest.raises(TrustError):
        open_pack("example", lock="cubin-loader.lock")


def test_a_quirk_file():
    pack = open_pack("./source", quirks="quirks.json")
    assert cubin_of(pack, n=1023) == CUBIN
    with pytest.raises(NoKernelError, match="old-driver"):
        cubin_of(pack, n=1024)


@pytest.mark.parametrize("scheme", [None, "fp8_block", "fp8_tensor", "nvfp4", "mxfp4", "int4"])
def test_a_tuning_file(scheme):
    pack, name = open_pack("./source", tuning="tuning"), scheme or "bf16"
    experts = random_experts(8, 256, 128, device="cpu", scheme=scheme)
    call = Call(torch.empty(1, 256).bfloat16(), experts, None, moe.Routing.renormalize(2))
    by_tokens = pack.choices(H100).get(saved.layer_key(Request(call, H100)))
    choices = [saved.preferred(by_tokens, tokens) for tokens in (1, 4)]
    assert choices == [(), (f"gemm1_{name}", f"gemm2_{name}")]


def test_a_tuning_file_of_version_2():
    pack = open_pack("./source", tuning=Path(__file__).with_name("stored") / "2" / "tuning")
    assert "chosen" in str(explanation := pack.explain("saxpy", device=H100, dtype="f32", n=1024))
    assert explanation.tuned and pack.choices(H100).get("own key") == {3: ("a", "b"), 8: ()}


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "int4", "int4_128"])
def test_prepared_weights(scheme):
    kept = torch.load("prepared.pt")[scheme]
    stored = moe.Prepared(**kept["prepared"])
    assert torch.equal(stored.dequantize(0), kept["values"])
    # The shipped kernels still read this layout.
    fresh = moe.prepare(stored.restore(), "gate_first")
    assert fresh.tiling == stored.tiling and torch.equal(fresh.data, stored.data)
