"""The docs' examples run, and the reference is complete."""

import re
import struct

import pytest
import torch
import typer
from support.packs import ROOT

import cubin_loader
import kernel_manifest
from cubin_loader import cli, moe, settings, tuning

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def tutorial(tmp_path, monkeypatch, run):
    """Follows the tutorial up to its launch, and returns that code."""
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "scale").mkdir()
    for name, language in (("scale.cu", "cuda"), ("pack.toml", "toml")):
        (folder / name).write_text(blocks("docs/tutorial.md", language)[0])
    for line in blocks("docs/tutorial.md", "sh")[0].splitlines():
        assert run(*line.split()[1:]).code == 0
    return blocks("docs/tutorial.md", "python")[0]


@pytest.mark.nvcc
@pytest.mark.recorded
def test_the_tutorial_reaches_the_driver(tutorial, driver, tensors):
    exec(tutorial.replace('"cuda"', '"cpu"'), {})
    [launch] = driver.launches
    assert ("bfloat16" in launch.symbol, launch.arguments[2]) == (True, struct.pack("f", 3))
    assert (launch.grid, launch.block) == ((4, 1, 1), (256, 1, 1))


@pytest.mark.nvcc
@pytest.mark.gpu
def test_the_tutorial_on_a_gpu(tutorial):
    exec(tutorial, names := {})
    assert names["out"].tolist() == [3.0] * 1000


@pytest.mark.gpu
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/moe.md",
        "docs/serving.md",
        "docs/distributed.md",
        "docs/lora.md",
        "docs/flashinfer.md",
    ],
)
def test_the_moe_examples(page):
    exec(blocks(page, "python")[0], names := {})
    assert names["out"].shape == names["x"].shape and torch.isfinite(names["out"]).all()


@pytest.mark.gpu
def test_the_launching_examples():
    *first, last = blocks("docs/launching.md", "python")
    exec("\n".join(first), names := {})
    assert (names["x"].tolist(), names["y"].tolist()) == ([3.5] * 1024, [5] * 1024)
    exec(last, names)
    assert names["pack"].explain("saxpy", dtype="f32", n=1024).tuned


@pytest.mark.gpu
def test_the_transformers_example():
    exec(blocks("docs/transformers.md", "python")[0], names := {})
    assert names["out"][0, :3].tolist() == [1, 5, 9] and names["out"].shape[1] > 3


@pytest.mark.gpu
def test_the_cupy_example():
    pytest.importorskip("cupy")
    exec(blocks("docs/other-kernels.md", "python")[0], names := {})
    assert names["out"].tolist() == [2] * 1024


def test_every_public_name_command_and_variable_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    names = [*cubin_loader.__all__, *moe.__all__, *kernel_manifest.__all__, *tuning.__all__]
    names += [f"CUBIN_LOADER_{name.upper()}" for name in settings.Options.__annotations__]
    names += [f"`{name}" for name in typer.main.get_command(cli.app).commands]
    assert [name for name in names if name not in text] == []


def flags(command):
    yield from (flag for option in command.params for flag in option.opts if flag[0] == "-")
    for inner in getattr(command, "commands", {}).values():
        yield from flags(inner)


def test_the_reference_lists_every_flag():
    listed = re.findall(r"(?<![\w-])-[\w-]+", (ROOT / "docs/reference.md").read_text())
    assert set(flags(typer.main.get_command(cli.app))) - set(listed) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
