"""Cubins that were built elsewhere, of which the driver would refuse some."""

import pytest

from cubin_loader import CubinLoaderError
from cubin_loader.build import builder, nvcc

pytestmark = pytest.mark.nvcc

PTX = """.version 8.0
.target sm_90
.address_size 64
.visible .entry probe(.param .align 8 .b8 blob[24]) .reqntid 64, 2 { ret; }
"""
RECIPE = """name = "prebuilt"
version = "1"
signatures.probe = [{ name = "blob", type = "bytes", size = 24 }]
[[kernels]]
op = "probe"
source = "probe.cubin"
targets = ["sm_90"]
"""


def build(folder, more="", flags=(), recipe=RECIPE):
    compiler = nvcc.Nvcc.find()
    (folder / "probe.ptx").write_text(PTX)
    compiler.run("probe", ["-cubin", "-arch=sm_90", *flags, "probe.ptx"], folder)
    toolkit = compiler.version.rpartition(".")[0]
    (folder / "pack.toml").write_text(f'{recipe}toolkit = "{toolkit}"\n{more}')
    return builder.build(folder, folder / "out").manifest


@pytest.mark.parametrize("more", ["", "launch.block = [64, 2, 1]"])
def test_the_block_that_a_cubin_demands_is_its_only_one(tmp_path, more):
    [kernel] = build(tmp_path, more).kernels
    assert (kernel.launch.block, kernel.launch.exact_block) == ((64, 2, 1), True)


@pytest.mark.parametrize("block", [64, 128, 256, [2, 64, 1], [64, 1, 2]], ids=str)
def test_any_other_block_is_refused(tmp_path, block):
    with pytest.raises(CubinLoaderError, match=r"launch.block .* demands \(64, 2, 1\)"):
        build(tmp_path, f"launch.block = {block}")


def test_an_unlinked_cubin_is_refused(tmp_path):
    with pytest.raises(CubinLoaderError, match=r"probe\.cubin: .*relocatable.*-dlink"):
        build(tmp_path, flags=["-rdc=true"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("size = 24", "size = 16", "takes 16 bytes, and the kernel's takes 24"),
        (", size = 24", "", "`size` must be given"),
        ("signatures.probe", "signatures.other", "declare its parameters"),
    ],
)
def test_opaque_bytes_are_held_to_their_size(tmp_path, old, new, message):
    with pytest.raises(CubinLoaderError, match=message):
        build(tmp_path, recipe=RECIPE.replace(old, new))
