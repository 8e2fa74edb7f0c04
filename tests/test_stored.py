"""Files that users have stored keep opening. `stored/1` holds one of each format, at version 1.

Never write those files again: a new version gets a folder of its own. Their pack, `kept`, is one
kernel of the example pack.
"""

import json
import pickle
import shutil
import struct
from pathlib import Path

import msgspec
import pytest
import torch

from cubin_loader import Gpu, ManifestError, NoKernelError, Pack, TrustError, moe, open_pack
from cubin_loader.moe import kernels
from cubin_loader.moe.call import Call
from cubin_loader.moe.pipelines import saved
from cubin_loader.moe.pipelines.request import Request
from cubin_loader.moe.survey import Survey
from cubin_loader.moe.testing.samples import random_experts
from kernel_manifest.source_layout import digest

SECOND = Path(__file__).with_name("stored") / "2"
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


def test_an_artifact_in_a_registry(serve):
    pytest.importorskip("oras")
    files = {f"sha256:{digest(p.read_bytes())}": p for p in Path("source").rglob("*.*")}
    files["kept-1.0"] = SECOND / "artifact.json"

    def registry(handler, _):
        handler.answer(200, files[handler.path.rpartition("/")[2]].read_bytes())

    url = f"oci+{serve(Path('nothing'), always=registry, faulty='').url}/packs/kept-1.0.json"
    assert cubin_of(open_pack(url, keys="key.pub.pem", offline=False)) == CUBIN


def test_a_lock_file():
    assert cubin_of(open_pack("kept", lock="cubin-loader.lock", cache="fetched")) == CUBIN
    with pytest.raises(TrustError):
        open_pack("example", lock="cubin-loader.lock")


def test_a_quirk_file():
    pack = open_pack("./source", quirks="quirks.json")
    assert cubin_of(pack, n=1023) == CUBIN
    with pytest.raises(NoKernelError, match="old-driver"):
        cubin_of(pack, n=1024)


def test_a_quirk_file_of_version_2():
    pack = open_pack("./source", quirks=SECOND / "quirks.json")
    assert pack.select("saxpy", device=Gpu("9.0", name="NVIDIA H200"), dtype="f32")
    with pytest.raises(NoKernelError, match="hangs-on-h20"):
        pack.select("saxpy", device=Gpu("9.0", name="NVIDIA H20"), dtype="f32")


@pytest.mark.recorded
def test_a_pickle_and_the_text_of_a_graph(driver, tensors):
    pack, kernel, sequence = pickle.loads((SECOND / "launches/example.pickle").read_bytes())
    assert (pack.manifest.label, kernel.name) == ("example-1.0", "saxpy_f32_1_sm90")
    x, y = torch.zeros(8), torch.zeros(8)
    sequence.launch(x, y)
    text = (SECOND / "launches/graph.json").read_text().strip()
    torch.ops.cubin_loader.launch(text, [], [x, y], [8, 1], [2.0])
    packed = struct.pack("=QQfq", x.data_ptr(), y.data_ptr(), 2, 8)
    assert [b"".join(launch.arguments) for launch in driver.launches] == [packed] * 2
    with pytest.raises(ManifestError, match="upgrade"):
        Pack.from_identity('{"schema_version": 2}')


@pytest.mark.parametrize("scheme", [None, "fp8_block", "fp8_tensor", "nvfp4", "mxfp4", "int4"])
def test_a_tuning_file(scheme):
    pack, name = open_pack("./source", tuning="tuning"), scheme or "bf16"
    experts = random_experts(8, 256, 128, device="cpu", scheme=scheme)
    call = Call(torch.empty(1, 256).bfloat16(), experts, None, moe.Routing.renormalize(2))
    by_tokens = pack.choices(H100).get(saved.layer_key(Request(call, H100)))
    choices = [saved.preferred(by_tokens, tokens) for tokens in (1, 4)]
    assert choices == [(), (f"gemm1_{name}", f"gemm2_{name}")]


def test_a_tuning_file_of_version_2():
    pack = open_pack("./source", tuning=SECOND / "tuning")
    assert "chosen" in str(explanation := pack.explain("saxpy", device=H100, dtype="f32", n=1024))
    assert explanation.tuned and pack.choices(H100).get("own key") == {3: ("a", "b"), 8: ()}


@pytest.mark.parametrize(
    "scheme",
    [
        *("nvfp4", "mxfp4", "int4", "int4_128"),
        *("int4_zp", "int4_zp_128", "int8", "int8_channel", "fp8_groups", "mxfp8"),
    ],
)
def test_prepared_weights(scheme):
    kept = (torch.load("prepared.pt") | torch.load(SECOND / "prepared.pt"))[scheme]
    stored = moe.Prepared(**kept["prepared"])
    assert torch.equal(stored.dequantize(0), kept["values"])
    # The shipped kernels still read this layout.
    fresh = moe.prepare(stored.restore(), "gate_first")
    assert fresh.tiling == stored.tiling and torch.equal(fresh.data, stored.data)


def test_a_survey():
    record = msgspec.json.decode((SECOND / "survey.json").read_bytes(), type=Survey)
    [case] = record.cases
    assert (record.card.capability, case.shape.top_k, case.times[case.chosen]) == ("8.9", 2, 10)


@pytest.mark.parametrize("earlier", kernels.EARLIER)
def test_every_released_kernel_keeps_its_name(earlier):
    """Tuning files, quirk rules and `force` hold those names."""
    old, new = ({k.name for k in open_pack(p).manifest.kernels} for p in (earlier, kernels.PACK))
    assert old - new == set()
