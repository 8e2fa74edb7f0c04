import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.packs import ROOT

from cubin_loader.moe.arguments import ceil_div
from cubin_loader.moe.pipelines.workspace import table_capacity


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_kernels_index_maps(tmp_path):
    source, program = Path(__file__).with_name("index_math.cpp"), tmp_path / "program"
    include = f"-I{ROOT / 'packs/moe'}"
    subprocess.run(["c++", "-std=c++17", "-O1", include, source, "-o", program], check=True)
    result = subprocess.run([program], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")


@given(st.lists(st.integers(0, 700), min_size=1, max_size=40), st.sampled_from([8, 16, 96, 320]))
def test_the_tile_table_holds_any_routing(rows, tile_tokens):
    tiles = sum(ceil_div(count, tile_tokens) for count in rows)
    assert tiles <= table_capacity(sum(rows), len(rows), tile_tokens)
