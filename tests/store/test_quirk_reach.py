"""Which GPUs and kernels a rule hits, and what `doctor` says of that."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support.packs import document, entry, manifest

from cubin_loader import Gpu, ManifestError, open_pack
from kernel_manifest import quirks
from kernel_manifest.schema import Condition, QuirkRule

HOPPERS = ["H20", "H20 MIG 1g.12gb", "H20-3e", "H200", "GH200 480GB", "H100 80GB HBM3"]


@pytest.mark.parametrize(
    ("when", "hit"),
    [
        ({"gpu_model": ("H20",)}, HOPPERS[:2]),
        ({"gpu_model": (" nvidia  h20 ", "H200")}, [*HOPPERS[:2], "H200"]),
        ({"gpu_model": ("H100",)}, []),
        ({"gpu_name": ("H20",)}, HOPPERS[:5]),
    ],
)
def test_a_model_is_exact_and_a_name_is_a_part(when, hit):
    gpus = {name: Gpu("9.0", name=f"NVIDIA {name}") for name in HOPPERS} | {"": Gpu("9.0")}
    assert [n for n, gpu in gpus.items() if quirks.applies(Condition(**when), "p", gpu, {})] == hit


@pytest.fixture
def rules(tmp_path, monkeypatch):
    def set_rules(*given):
        full = [{"id": f"r{n}", "reason": "Bad."} | rule for n, rule in enumerate(given)]
        (path := tmp_path / "quirks.json").write_text(json.dumps({"quirks": full}))
        monkeypatch.setenv("CUBIN_LOADER_QUIRKS", str(path))

    return set_rules


def test_an_empty_model_is_refused(rules):
    rules({"match": {"op": "add"}, "when": {"gpu_model": [" "]}})
    with pytest.raises(ManifestError, match=r"gpu_model\[0\]: is empty"):
        open_pack("example")


def test_the_doctor_shows_each_rules_gpus_and_kernels(rules, run, toy, monkeypatch, caplog):
    monkeypatch.setenv("CUBIN_LOADER_SOURCES", str(toy.folder))
    rules(
        {"match": {"name": "k0"}, "when": {"pack": "toy", "gpu_name": ["H20"]}},
        {"match": {"name": "k1"}, "when": {"pack": "toy", "gpu_model": ["H20"]}},
        {"match": {"name": "k2"}, "when": {"pack": "toy", "gpu_model": ["H2O"]}},
        {"match": {"op": "op"}, "when": {"pack": "toy", "shape": {"n": {"min": 9}}}},
    )
    said = " ".join(run("doctor", "--gpu", "9.0").out.split())
    for words in (
        "kernels: k0 GPUs: NVIDIA H20, NVIDIA H20-3e, NVIDIA H200, NVIDIA H200 NVL, NVIDIA GH200",
        "r1 blocks 1 kernels on other machines: Bad. kernels: k1 GPUs: NVIDIA H20 quirk",
        "kernels: k2 GPUs: none here, and no common model",
        "r3 blocks 3 kernels: Bad. kernels: k0, k1, k2 GPUs: all only if: n is at least 9",
    ):
        assert words in said
    assert not caplog.messages and run("doctor", "--quirk", "r9").code == 0
    assert "--quirk r9: no rule" in caplog.text


def test_the_doctors_work_is_not_rules_times_kernels(rules, run, tmp_path, monkeypatch):
    kernels = [entry(f"k{n}", attributes={"tile": n % 100}) for n in range(1000)]
    (tmp_path / "toy-1.0.json").write_text(json.dumps(document(*kernels)))
    monkeypatch.setenv("CUBIN_LOADER_SOURCES", str(tmp_path))
    rules(*({"match": {"op": "op", "tile": n}, "when": {"pack": "toy"}} for n in range(100)))
    looks, value_of = [], quirks.value_of
    monkeypatch.setattr(quirks, "value_of", lambda k, key: looks.append(k.op) or value_of(k, key))
    found = json.loads(run("doctor", "--gpu", "9.0", "--json", "--quirk", "r7").out)["packs"][0]
    assert looks.count("op") == 2 * len(kernels) and "block every kernel" in found["problems"][0]
    assert [len(found["quirks"][n]["names"]) for n in (6, 7)] == [3, 10]


VALUES = st.sampled_from([0, 1, 1.0, 0.5, True, False, "1", "k0"])
MATCHES = st.dictionaries(
    st.sampled_from(["a", "b", "name"]), VALUES | st.tuples(VALUES, VALUES), min_size=1
)


@given(
    st.lists(st.tuples(st.dictionaries(st.sampled_from("ab"), VALUES), st.booleans())),
    st.none() | MATCHES,
)
@example([({"a": 1.0}, False), ({"a": True}, False)], {"a": 1})
def test_the_index_agrees_with_the_rule(drawn, match):
    entries = [
        entry(f"k{n}", attributes=attributes, quirks=["q"] * listed)
        for n, (attributes, listed) in enumerate(drawn)
    ]
    kernels = manifest(*entries, quirks=[{"id": "q", "reason": ""}]).kernels
    rule = QuirkRule("q", "", match)
    named = {kernel.name for kernel in kernels if quirks.names(rule, kernel)}
    assert quirks.KernelIndex(kernels).named_by(rule) == named
