"""Kernels as their authors write them: templates, with headers from anywhere."""

import pytest

from cubin_loader import CubinLoaderError, Gpu, open_pack
from cubin_loader.build import builder, nvcc
from kernel_manifest.cubin import read_cubin

pytestmark = pytest.mark.nvcc

RECIPE = """
name = "norm"
version = "1"
license = "mit or Apache-2.0"
license_files = ["LICENSE"]
flags = ["-lineinfo"]  # which names files
include = ["made_up_package:include"]

[[kernels]]
op = "norm"
source = "norm.cu"
aliases.Config = "ops::Config<{width}, {fast}>"
symbol = "ops::norm<{T}, {Config}>"
attributes = { fast = true }
matrix = { T = ["unsigned int", "float"], width = [4, 8] }
targets = ["sm_90"]
launch = { shared_bytes = "{Config}::BYTES + EXTRA", block = ["{width} * 2", 2, 1] }
"""
SOURCE = """
#include <cassert>
#define HEADER <library/config.h>
#include HEADER
namespace ops {
namespace { __device__ int calls; }
template <class T, class C> static __global__ void norm(T* out) { check(*out += calls++ + EXTRA); }
}
"""
HEADER = """
#define EXTRA 1
namespace ops {
template <int W, bool FAST> struct Config { static constexpr int BYTES = FAST ? 100 * W : 0; };
template <class T> __device__ void check(T value) { assert(value); }  // which holds __FILE__
}
"""


def write(root, monkeypatch, recipe=RECIPE, source=SOURCE):
    (library := root / "site/made_up_package/include/library").mkdir(parents=True)
    (library / "config.h").write_text(HEADER)
    (root / "site/made_up_package/__init__.py").write_text("raise ImportError('it was run')")
    monkeypatch.syspath_prepend(root / "site")
    (root / "pack.toml").write_text(recipe)
    (root / "norm.cu").write_text(source)
    (root / "LICENSE").write_bytes(b"\xef\xbb\xbfFree.\r\n")
    return root


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root, runs, run = tmp_path_factory.mktemp("norm"), [], nvcc.Nvcc.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nvcc.Nvcc, "run", lambda *given: runs.append(given[2][0]) or run(*given))
        return builder.build(write(root, patch), root / "out"), runs


def test_instances_share_a_front_end_and_get_a_cubin_each(built):
    (result, runs), h100 = built, Gpu("9.0")
    assert (result.compiled, runs.count("-E"), runs.count("-ptx")) == (4, 1, 2)
    kernel = open_pack(result.path).select("norm", device=h100, T="unsigned int", width=8)
    entry = kernel.entry
    assert list(read_cubin(kernel.fetch()).kernels) == [entry.symbol]
    assert (entry.name, entry.launch.shared_bytes) == ("norm_unsigned_int_8_sm90", 801)
    assert entry.launch.block == (16, 2, 1)
    assert [p.type for [p] in result.manifest.signatures.values()] == ["u32*", "f32*"]


def test_the_manifest_carries_the_licence(built):
    manifest = built[0].manifest
    assert (manifest.license, manifest.license_files) == (
        "MIT OR Apache-2.0",
        {"LICENSE": "Free.\n"},
    )


def test_the_same_bytes_from_any_folder(built, tmp_path, monkeypatch):
    root = write(tmp_path / 'a $b "c"', monkeypatch)
    assert builder.build(root, tmp_path / "out").path.read_bytes() == built[0].path.read_bytes()


def test_a_header_behind_a_macro_is_watched_with_no_compiler(built, tmp_path, monkeypatch):
    root, out = write(tmp_path, monkeypatch), built[0].path.parent
    monkeypatch.setattr(nvcc.subprocess, "run", lambda *_, **__: pytest.fail("it ran a program"))
    assert builder.check(root, out) == built[0].manifest
    (root / "site/made_up_package/include/library/config.h").write_text(HEADER + "\n")
    with pytest.raises(CubinLoaderError, match="older than the sources of 4 cubins"):
        builder.check(root, out)


@pytest.mark.parametrize(
    ("old", "new", "source", "message"),
    [
        ("ops::norm", "ops::nrom", SOURCE, r'pack.toml\(1\): error.* no member "nrom"'),
        ("", "", SOURCE + "#if VARIANT_FAST\n#endif", r'Give it macros = \["fast"\]'),
        ("", "", "#include <library/gone.h>", "library/gone.h: No such file"),
        ("made_up_package", "absent_package", SOURCE, "package absent_package, which is not"),
        (":include", ":headers", SOURCE, "is no folder"),
        ("mit or", "Free or", SOURCE, "not an SPDX expression"),
        ('["LICENSE"]', '["COPYING"]', SOURCE, "cannot read the licence"),
        ("ops::norm", "x; ops::norm", SOURCE, r"a C\+\+ name or expression"),
    ],
    ids=["symbol", "macro", "header", "package", "folder", "licence", "file", "statement"],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, old, new, source, message):
    with pytest.raises(CubinLoaderError, match=message):
        builder.build(
            write(tmp_path, monkeypatch, RECIPE.replace(old, new), source), tmp_path / "o"
        )
