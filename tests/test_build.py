import json
import re
import shutil

import pytest
from support.packs import ROOT

from cubin_loader import CubinLoaderError, open_pack
from cubin_loader.build import builder, nvcc
from cubin_loader.build.variants import read_recipe
from cubin_loader.errors import BuildError
from kernel_manifest.source_layout import MANIFEST_FILE, blob_file

RECIPE = """
name = "tiny"
version = "1.0"
gpus = ["9.0"]

[signatures]
fill = [{ name = "out", type = "i32*" }]

[[kernels]]
op = "fill"
source = "fill.cu"
targets = ["sm_90"]
matrix = { value = [1, 2] }
"""
SOURCE = """
#include "offset.h"
namespace { __device__ __noinline__ int hidden(int* p) { return *p + OFFSET; } }
extern "C" __global__ void __launch_bounds__(32) fill(int* out) {
  *out = hidden(out) + VARIANT_VALUE;
}
"""
SPILLS = """
extern "C" __global__ void __launch_bounds__(1024, 2) fill(volatile int* out) {
  int kept[80];
  _Pragma("unroll") for (int i = 0; i < 80; ++i) kept[i] = out[i + threadIdx.x];
  _Pragma("unroll") for (int i = 0; i < 80; ++i) out[i] = kept[79 - i];
}
"""
SERIALIZED = """
extern "C" __global__ void __launch_bounds__(128) fill(int* out) {
  float d[4] = {};
  asm volatile("wgmma.fence.sync.aligned;");
  for (int i = 0; i < *out; ++i) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 "
                 "{%0,%1,%2,%3}, %4, %4, 1, 1, 1, 0, 0;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(0ull));
    d[0] *= 2;
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
  *out = d[0] + d[1] + d[2] + d[3];
}
"""


def write_pack(folder, recipe=RECIPE, source=SOURCE):
    folder.mkdir(exist_ok=True)
    (folder / "pack.toml").write_text(recipe)
    (folder / "fill.cu").write_text(source)
    (folder / "offset.h").write_text("#define OFFSET 1\n")
    return folder


def files(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.nvcc
def test_the_same_bytes_from_another_folder_and_from_files_saved_on_windows(tmp_path):
    builder.build(write_pack(tmp_path / "a"), tmp_path / "out_a")
    other = write_pack(tmp_path / "with space")
    for path in other.iterdir():
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    builder.build(other, tmp_path / "out_b", jobs=1)
    assert files(tmp_path / "out_a") == files(tmp_path / "out_b")
    names = [k.name for k in open_pack(tmp_path / "out_a").manifest.kernels]
    assert names == ["fill_1_sm90", "fill_2_sm90"]


@pytest.mark.nvcc
def test_only_what_changed_is_compiled_and_only_stale_blobs_are_removed(tmp_path, run):
    pack, out = write_pack(tmp_path / "pack"), tmp_path / "out"
    first = run("build", pack, "--out", out, "--json")
    assert (json.loads(first.out)["compiled"], "Compiling 2/2" in first.err) == (2, True)
    (out / "blobs" / "notes.txt").write_text("mine")
    assert builder.build(pack, out).compiled == 0
    assert run("build", pack, "--out", out, "--check").code == 0

    write_pack(pack, RECIPE.replace("[1, 2]", "[1, 3]"))
    assert builder.build(pack, out).compiled == 1
    write_pack(pack, RECIPE.replace("[1, 2]", "[1, 3]") + "priority = 1\n")
    assert "does not match pack.toml" in run("build", pack, "--out", out, "--check").err
    (pack / "offset.h").write_text("#define OFFSET 2\n")
    assert "older than the sources of 2 cubins" in run("build", pack, "--out", out, "--check").err
    built = builder.build(pack, out)
    blobs = {blob_file(kernel.sha256) for kernel in built.manifest.kernels}
    assert (built.compiled, set(files(out))) == (2, {*blobs, "blobs/notes.txt", "tiny-1.0.json"})


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("old", "new", "source", "message"),
    [
        ("", "", SPILLS, "spills registers"),
        ("sm_90", "sm_90a", SERIALIZED, "wgmma instructions that ptxas serialized"),
        ("", "", "syntax error", "nvcc failed on fill_"),
        ('["9.0"]', '["9.0", "12.0"]', SOURCE, "op fill has no kernel that runs on 12.0"),
        ("i32*", "i32", SOURCE, r"parameter out \(i32\) takes 4 bytes"),
        ("", "", SOURCE.replace(" fill(", " other("), "no __global__ function 'fill', only: other"),
        (
            "matrix",
            "launch = { shared_bytes = 300000 }\nmatrix",
            SOURCE,
            "within its shared memory",
        ),
    ],
    ids=["spill", "serialized", "syntax", "coverage", "signature", "missing", "shared"],
)
def test_a_defect_fails_the_build_and_writes_nothing(tmp_path, old, new, source, message):
    pack = write_pack(tmp_path / "pack", RECIPE.replace(old, new).replace("[1, 2]", "[1]"), source)
    with pytest.raises(CubinLoaderError, match=message):
        builder.build(pack, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.nvcc
def test_one_kernel_can_have_its_own_flags_and_accept_spills(tmp_path):
    own = 'allow_spills = true\nflags = ["-DOWN", "-Xptxas", "-O3", "-dopt=on", "-x=cu"]\n'
    source = f"#ifdef OWN{SPILLS}#endif"
    pack = write_pack(tmp_path / "pack", RECIPE.replace("[1, 2]", "[1]") + own, source)
    assert builder.build(pack, tmp_path / "out").compiled == 1


def test_a_table_in_a_matrix_sets_several_attributes(tmp_path):
    pairs = 'value = [1, 2], kind = [{ a = 3, b = "x" }, { a = 4, b = "y" }]'
    _, variants = read_recipe(
        write_pack(tmp_path / "pack", RECIPE.replace("value = [1, 2]", pairs))
    )
    assert [variant.name for variant in variants][1:3] == ["fill_1_4_y_sm90", "fill_2_3_x_sm90"]


@pytest.mark.nvcc
def test_a_variant_can_need_a_newer_toolkit(tmp_path):
    later = (
        RECIPE[RECIPE.index("[[kernels]]") :].replace("[1, 2]", "[9]") + 'min_toolkit = "99.0"\n'
    )
    built = builder.build(write_pack(tmp_path / "pack", RECIPE + later), tmp_path / "out")
    assert (built.compiled, built.skipped) == (2, ["fill_9_sm90"])
    with pytest.raises(BuildError, match=r"op fill needs CUDA 99\.0"):
        builder.build(
            write_pack(tmp_path / "pack", RECIPE + 'min_toolkit = "99.0"'), tmp_path / "out"
        )


def test_all_shared_parameters_that_no_kernel_has_are_named_at_once(tmp_path):
    recipe = RECIPE + "\n[parameters]\nuot.align = 16\nout.align = 16\nni.const = true\n"
    with pytest.raises(builder.BuildError, match="names uot, ni, which no kernel has"):
        builder.build(write_pack(tmp_path / "pack", recipe), tmp_path / "out")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("matrix", "matrics", r"\$.kernels\[0\]: unknown key 'matrics'"),
        ("[1, 2]", '["$(touch x)"]', "expected .*a word of letters"),
        ("fill.cu", "`x`.cu", "expected a relative path"),
        ("fill.cu", "gone.cu", "gone.cu, is not a file"),
        ("[1, 2]", "[1, 1]", "duplicate name 'fill_1_sm90'"),
        ("i32*", "{dtype}*", "names 'dtype', which is not one of its attributes"),
        ('["9.0"]', "[9.0]", 'expected a version such as "9.0"'),
        ('"tiny"', "tiny", "not valid TOML.*line 2"),
    ],
)
def test_a_bad_recipe_is_refused_before_nvcc_runs(tmp_path, old, new, message):
    with pytest.raises(CubinLoaderError, match=message):
        builder.check(write_pack(tmp_path / "pack", RECIPE.replace(old, new)), tmp_path / "out")


@pytest.mark.parametrize("code", ["C7508", "C7510", "C7517", "C7519"])
def test_what_ptxas_only_mentions_is_an_error(code):
    with pytest.raises(BuildError, match=code):
        nvcc.check_report("k", f"ptxas info    : ({code}) Potential Performance Loss")


def test_no_compiler(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setattr(nvcc.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(BuildError, match="`build` extra"):
        nvcc.Nvcc.find()


class TestArtifacts:
    folder = ROOT / "artifacts"

    @pytest.mark.parametrize("name", ["example", "moe"])
    def test_are_as_new_as_their_sources_and_valid(self, name, run):
        label = builder.check(ROOT / "packs" / name, self.folder).label
        assert run("validate", self.folder / f"{label}.json").code == 0

    def test_have_no_stale_blob_and_fit_in_24_mib(self):
        present = files(self.folder)
        packs = [open_pack(self.folder / name) for name in present if MANIFEST_FILE.fullmatch(name)]
        needed = {blob_file(k.sha256) for pack in packs for k in pack.manifest.kernels}
        assert {name for name in present if name.startswith("blobs/")} == needed
        assert sum(map(len, present.values())) <= 24 << 20

    @pytest.mark.nvcc
    def test_rebuild_to_the_same_cubins(self, tmp_path):
        shipped = open_pack("example").manifest
        if nvcc.Nvcc.find().version not in shipped.compilers:
            pytest.skip(f"they were built by nvcc {shipped.compilers[0]}")
        assert builder.build(ROOT / "packs" / "example", tmp_path).manifest == shipped


class TestTheReleasedRecipe:
    """example-1.0, with its macros and its declared signatures."""

    @pytest.fixture
    def pack(self, tmp_path):
        return shutil.copytree(ROOT / "tests/authoring/example-1.0", tmp_path / "pack")

    @pytest.mark.parametrize(
        ("file", "old", "new", "message"),
        [
            ("add.cu", "a + b", "b + a", "older than the sources of 4 cubins"),
            ("pack.toml", "priority = 1", "priority = 2", "does not match"),
            ("pack.toml", "align = 16", "align = 8", "does not match"),
        ],
    )
    def test_is_checked_against_its_version_1_manifest(self, pack, file, old, new, message):
        assert builder.check(pack, ROOT / "artifacts").schema_version == 1
        (pack / file).write_text((pack / file).read_text().replace(old, new))
        with pytest.raises(BuildError, match=message):
            builder.check(pack, ROOT / "artifacts")

    @pytest.mark.nvcc
    def test_builds_to_the_same_cubins(self, pack, tmp_path):
        recipe = (pack / "pack.toml").read_text()  # one target shows as much as four
        recipe = re.sub("gpus = .*", "", re.sub("targets = .*", 'targets = ["sm_90"]', recipe))
        (pack / "pack.toml").write_text(recipe)
        built = builder.build(pack, tmp_path / "out")
        shipped = open_pack(ROOT / "artifacts/example-1.0.json").manifest
        assert (built.compiled, built.warnings) == (5, [])
        if built.manifest.compilers == shipped.compilers:
            assert {k.sha256 for k in built.manifest.kernels} < {k.sha256 for k in shipped.kernels}
