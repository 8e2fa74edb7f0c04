"""Installs the project outside the checkout, with no nvcc on PATH, and runs the demo."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from support.packs import ROOT

TOOLS = ("git", "gcc", "cc", "as", "ld", "x86_64-linux-gnu-gcc", "aarch64-linux-gnu-gcc")
IGNORED = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__")


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    pytest.importorskip("build.util")
    folder = tmp_path_factory.mktemp("forms")
    copy = shutil.copytree(ROOT, folder / "project", symlinks=True, ignore=IGNORED)
    shutil.copy(ROOT / ".gitignore", copy)
    git = ("git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        call(*git, *step)
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, copy, cwd=folder)
    [wheel], [sdist] = folder.glob("*-abi3-*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{copy.as_uri()}"}


def test_auditwheel_accepts_the_wheels_tag(forms):
    pytest.importorskip("auditwheel")
    report = call(sys.executable, "-m", "auditwheel", "show", forms["wheel"])
    oldest = re.search(r'platform\s+tag:\s+"manylinux_2_(\d+)_', report)
    assert int(oldest[1]) <= int(re.search(r"-manylinux_2_(\d+)_", forms["wheel"].name)[1])


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_the_demo_runs(forms, form, tmp_path):
    (tools := tmp_path / "tools").mkdir()
    for path in filter(None, map(shutil.which, TOOLS)):
        (tools / path.split("/")[-1]).symlink_to(path)
    site = tmp_path / "site"
    place = {"cwd": tmp_path, "env": os.environ | {"PATH": str(tools), "PYTHONPATH": str(site)}}
    alone = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--target", site)
    call(sys.executable, "-m", "pip", "install", *alone, forms[form], **place)
    packs = json.loads(call(site / "bin/cubin-loader", "list", "--json", **place))
    assert {pack["source"] for pack in packs} == {str(site / "cubin_loader/artifacts")}
    demo = json.loads(call(site / "bin/cubin-loader", "demo", "--gpu", "9.0", "--json", **place))
    assert len(demo["kernels"]) == 5
