import json
import os
import subprocess
import sys

import pytest
from support.packs import document, entry, write_toy

from cubin_loader import SettingsError, open_pack
from cubin_loader.settings import resolve


@pytest.mark.parametrize("gpu", ["9.0", "90", "sm_90", "SM_90a", " 9.0 "])
def test_explain_with_a_stand_in(run, gpu):
    result = run(
        "explain", "example-1.0", "--op", "saxpy", "--gpu", gpu, "dtype=f32", "n=6", "--json"
    )
    found = json.loads(result.out)
    reasons = {each["name"]: each["reason"] for each in found["candidates"]}
    assert (result.code, found["chosen"]) == (0, "saxpy_f32_1_sm90")
    assert "multiple of 4" in reasons["saxpy_f32_4_sm90"] and len(reasons) == 16


def test_list_says_what_has_run_on_hardware(run):
    assert {pack["name"] for pack in json.loads(run("list", "--json").out)} == {"example", "moe"}
    targets = json.loads(run("list", "moe-0.1.0", "--json").out)["targets"]
    assert "H100" in targets["sm_90a"] and "only built" in targets["sm_120f"]


def test_the_doctor_names_quirks_and_what_is_missing(run, tmp_path, monkeypatch):
    assert run("doctor", "--gpu", "9.0", "--check").code == 0
    rule = {"id": "no-add", "reason": "It hangs.", "match": {"op": "add"}}
    (rules := tmp_path / "quirks.json").write_text(json.dumps({"quirks": [rule]}))
    monkeypatch.setenv("CUBIN_LOADER_QUIRKS", str(rules))
    toy = write_toy(tmp_path / "source")
    (toy.folder / toy.blob()).unlink()
    monkeypatch.setenv("CUBIN_LOADER_SOURCES", str(toy.folder))
    result = run("doctor", "--gpu", "9.0", "--check")
    assert result.code == 1
    for words in ("no-add blocks 4 kernels: It hangs.", "cubin-loader fetch toy-1.0 --gpu 9.0"):
        assert words in result.out


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("list nothing", "there are: example-1.0, "),
        ("list ./nothing.json", "no such file"),
        ("list example --gpu H100", "9.0"),
        ("explain example --op nothing --gpu 9.0", "it has: add, saxpy"),
        ("explain example --op add --gpu 9.0 n", "KEY=VALUE"),
        ("demo --gpu 7.5", "no cubin for this GPU"),
        ("demo --gpu 9.0 --driver 11.8", "525"),
        ("fetch example --all --gpu 9.0", "leave out"),
        ("cache prune", "--older-than"),
        ("cache prune --older-than 3", "30d"),
        ("bundle import nothing.bundle", "cannot open"),
        ("bundle export example --all -o /dev/null/a.bundle", "Check the path"),
        ("build nothing --out out", "pack.toml"),
        ("publish example", "--to"),
    ],
)
def test_a_mistake_gives_its_cause_and_remedy(run, tmp_path, monkeypatch, command, words):
    monkeypatch.chdir(tmp_path)
    result = run(*command.split())
    assert result.code == 1 and "error: " in result.err and words in result.err


@pytest.mark.parametrize(
    "changes",
    [{"description": "\x1b[2J"}, {"\x1b]0;x\x07": 1}, {"description": "\u202e[bold]\x9b"}],
)
def test_a_manifest_puts_no_control_codes_on_a_terminal(run, tmp_path, changes):
    (path := tmp_path / "toy-1.0.json").write_text(json.dumps(document(entry(), **changes)))
    for command in ("list", "validate"):
        result = run(command, path)
        assert (result.out + result.err).replace("\n", " ").isprintable()


def test_an_upper_case_extension_and_an_ascii_terminal(tmp_path):
    (path := tmp_path / "TOY.JSON").write_text(json.dumps(document(entry(), description="Zoë")))
    command = [sys.executable, "-m", "cubin_loader", "list", path]
    shown = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert shown.startswith(rb"toy-1.0: Zo\xeb")


@pytest.mark.parametrize(
    ("name", "value"), [("offline", "maybe"), ("timeout", "1m"), ("timeout", "0"), ("log", "loud")]
)
def test_a_bad_setting_names_its_variable(monkeypatch, name, value):
    monkeypatch.setenv(variable := f"CUBIN_LOADER_{name.upper()}", value)
    with pytest.raises(SettingsError, match=variable):
        open_pack("example")


def test_an_argument_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("CUBIN_LOADER_OFFLINE", " Yes ")
    monkeypatch.setenv("CUBIN_LOADER_SOURCES", "a, b,")
    assert (resolve().offline, resolve().sources) == (True, ("a", "b"))
    given = resolve(offline=False, sources=[])
    assert (given.offline, given.sources) == (False, ())
