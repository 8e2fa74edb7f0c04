import json
import lzma
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cubin_loader import Gpu, open_pack
from kernel_manifest import source_layout as layout
from kernel_manifest.cubin import read_cubin
from kernel_manifest.errors import CubinError


@pytest.fixture
def saxpy():
    return open_pack("example").select("saxpy", device=Gpu("10.0"), dtype="f32", n=4)


def test_a_cubin_states_its_own_facts(saxpy):
    facts = read_cubin(saxpy.fetch())
    assert (facts.capability, facts.target, facts.toolkit) == ((10, 0), "sm_100f", "12.9")
    assert facts.kernels[saxpy.entry.symbol].parameter_sizes == (8, 8, 4, 8)
    assert facts.kernels[saxpy.entry.symbol].max_block == (256, 1, 1)


@pytest.mark.parametrize(
    ("changes", "key", "message"),
    [
        ({"size": 10**6}, "size", "is 1000000, and the cubin has"),
        ({"size": 2000}, "size", "expands past its declared size"),
        ({"sha256": "0" * 64}, "sha256", "no such file"),
        ({"target": "sm_90"}, "target", "the cubin is built for sm_100f"),
        ({"target": "sm_100a"}, "target", "the cubin is built for sm_100f"),
        ({"toolkit": "13.0"}, "toolkit", "built by 12.9"),
        ({"symbol": "daxpy"}, "symbol", "no kernel 'daxpy', only: _Z5saxpy"),
        (
            {"signature": "add"},
            "signature",
            "parameter out (f32*) takes 8 bytes, and the kernel's takes 4",
        ),
        ({"launch": {"block": [512, 1, 1]}}, "launch.block", "bound of 256 threads"),
    ],
)
def test_an_entry_is_held_against_its_cubin(example_copy, run, changes, key, message):
    document = json.loads(example_copy.read_text())
    assert document["kernels"][2]["target"] == "sm_100f"
    document["kernels"][2] |= changes
    example_copy.write_text(json.dumps(document))
    result = run("validate", example_copy, "--json")
    problem = json.loads(result.out)["problems"][0]
    assert (result.code, problem["path"]) == (1, f"$.kernels[2].{key}")
    assert message in problem["message"]


def test_a_swapped_blob_is_found_even_with_a_warm_cache(example_copy, run):
    assert run("fetch", example_copy, "--all").code == 0
    assert run("validate", example_copy).code == 0
    kernel = open_pack(example_copy).manifest.kernels[0]
    (example_copy.parent / layout.blob_file(kernel.sha256)).write_bytes(
        lzma.compress(bytes(kernel.size))
    )
    assert "$.kernels[0].sha256: does not match the cubin" in run("validate", example_copy).out


def test_other_elf_files_are_not_cubins():
    with pytest.raises(CubinError, match="this ELF file is for EM_"):
        read_cubin(Path(sys.executable).read_bytes())


@given(st.data())
def test_a_damaged_cubin_is_read_or_refused(saxpy, data):
    cubin = bytearray(saxpy.fetch())
    for _ in range(data.draw(st.integers(0, 6))):
        cubin[data.draw(st.integers(0, len(cubin) - 1))] = data.draw(st.integers(0, 255))
    try:
        facts = read_cubin(bytes(cubin[: data.draw(st.integers(0, 2 * len(cubin)))]))
    except CubinError as error:
        assert "cubin" in str(error)
    else:
        assert len(facts.kernels) <= 1


@given(st.data())
def test_a_damaged_blob_never_unpacks(saxpy, data):
    blob = bytearray(layout.compress(saxpy.fetch()))
    place = data.draw(st.integers(0, len(blob) - 1))
    if data.draw(st.booleans()):
        del blob[place:]
    else:
        blob[place] ^= data.draw(st.integers(1, 255))
    with pytest.raises(CubinError):
        layout.unpack(bytes(blob), saxpy.entry)


def test_decompression_stops_at_the_declared_size():
    with pytest.raises(CubinError, match="past its declared size of 100 bytes"):
        layout.decompress(lzma.compress(bytes(1 << 24), preset=0), 100)
