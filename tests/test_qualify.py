import json

import pytest


def misbehave_on_the_gpu(pack, entry):
    import torch

    from cubin_loader.example import check

    if entry.name.startswith("saxpy_f32_1"):
        torch.cuda._sleep(1 << 35)  # about 20 s
    if entry.name.startswith("saxpy_f32_4"):
        torch._assert_async(torch.zeros((), device="cuda"))  # spoils the context
    check(pack, entry)


@pytest.mark.recorded
def test_qualify_survives_a_hang_and_a_crash_and_its_rules_block_them(
    tmp_path, example_copy, run, driver, monkeypatch
):
    (tmp_path / "shaky.py").write_text(
        "import os, time\n"
        "def check(pack, kernel):\n"
        "    if kernel.name == 'saxpy_f32_1_sm90': time.sleep(600)\n"
        "    if kernel.name == 'saxpy_bf16_1_sm90': os._exit(9)\n"
        "    assert kernel.op != 'add', 'wrong sum'\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    (record := tmp_path / "record.json").symlink_to("elsewhere.json")
    result = run(
        "qualify",
        example_copy,
        "--check",
        "shaky:check",
        "--timeout",
        2,
        "--record",
        record,
        "--json",
    )
    found = json.loads(result.out)
    assert (result.code, found["passed"]) == (1, 2) and record.is_symlink()
    assert found["failed"] == {
        "saxpy_f32_1_sm90": "hung for 2 s",
        "saxpy_bf16_1_sm90": "crashed its process",
        "add_sm90": "AssertionError: wrong sum",
    }
    machine = {"gpu": "Recorded GPU", "capability": "9.0", "driver": "13.0"}
    assert list(json.loads(record.read_text())["cubins"].values()) == [[machine]] * 2
    (tmp_path / "quirks.json").write_text(json.dumps({"quirks": found["quirks"]}))
    monkeypatch.setenv("CUBIN_LOADER_QUIRKS", str(tmp_path / "quirks.json"))
    assert "quirk failed-add_sm90" in run("explain", example_copy, "--op", "add").err


@pytest.mark.recorded
def test_a_check_that_cannot_start_blames_no_kernel(driver, run, tmp_path):
    result = run("qualify", "example", "--check", "nowhere:check", "--record", tmp_path / "r.json")
    assert (result.code, "did not start" in result.err) == (1, True)
    assert not (tmp_path / "r.json").exists()


@pytest.mark.gpu
def test_a_real_hang_and_a_real_fault(run, tmp_path):
    options = ["--timeout", 12, "--record", tmp_path / "record.json", "--json"]
    result = run("qualify", "example", "--check", "test_qualify:misbehave_on_the_gpu", *options)
    found = json.loads(result.out)
    hang, fault = found["failed"].values()
    assert "hung" in hang and "assert" in fault.lower() and found["passed"] == 3
