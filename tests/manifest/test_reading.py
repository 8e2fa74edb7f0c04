import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.packs import ROOT, document, entry, manifest

from kernel_manifest import ManifestError, json_schema, limits, read_manifest
from kernel_manifest.reading import read_quirks

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=6,
)
FULL = document(
    entry(attributes={"tile": 8}, requires={"k": {"multiple_of": 8}}, quirks=["q"]),
    quirks=[
        {"id": "q", "reason": "r", "match": {"tile": [8]}, "when": {"driver": {"max": "13.0"}}}
    ],
)


def refusal(data):
    with pytest.raises(ManifestError) as caught:
        read_manifest(data if isinstance(data, bytes) else json.dumps(data).encode())
    return str(caught.value)


def with_fields(*fields, **options):
    fields = [{"name": f"f{index}", "type": "i32"} | own for index, own in enumerate(fields)]
    return with_parameter(type="struct", fields=fields, **options)


def with_parameter(**parameter):
    return document(signatures={"s": [{"name": "p"} | parameter]})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (document(entry(tile=3)), "$.kernels[0]: unknown key 'tile'"),
        (document(entry("a"), entry("a")), "$.kernels[1].name: duplicate name 'a'"),
        (document(entry(sha256="abc")), "$.kernels[0].sha256: expected a SHA-256 hash"),
        (document(entry(sha256="a" * 64 + "\n")), "$.kernels[0].sha256: expected a SHA-256 hash"),
        (
            document(schema_version=3, novelty=1),
            "schema version 3, and this cubin-loader reads up to 2",
        ),
        (document(entry(signature="other")), "$.kernels[0].signature: 'other' is not in"),
        (document(entry(quirks=["q"])), "$.kernels[0].quirks: 'q' has no rule"),
        (document(entry(target="9.0")), "$.kernels[0].target: expected a target such as"),
        (document(entry(toolkit=13.0)), '$.kernels[0].toolkit: expected a version such as "9.0"'),
        (
            document(entry(size=limits.CUBIN_BYTES + 1)),
            "$.kernels[0].size: expected an integer from 1",
        ),
        (document(entry(launch={"block": [1024, 2, 1]})), "at most 1024 threads"),
        (document(entry(attributes={"tile": [1]})), "$.kernels[0].attributes.tile: expected"),
        (document(entry(attributes={"device": 1})), "reserved"),
        (document(entry("../../x")), "$.kernels[0].name: expected letters"),
        (document(name="../x"), "$.name: expected lower-case words"),
        (document(version="1/../2"), "$.version: expected a version"),
        (document(description="\x1b[2J"), "$.description: expected one line with no control codes"),
        ({"name": "toy"}, "the key 'schema_version' is missing"),
        (with_parameter(type="float"), "$.signatures.s[0].type: unknown type 'float'"),
        (with_parameter(type="struct"), "a struct needs `fields`"),
        (with_parameter(type="i32", optional=True), "only a pointer"),
        (with_parameter(type="bytes"), "`size` must be given"),
        (with_parameter(type="i32", size=8), "only a struct, a union or bytes takes `size`"),
        (with_parameter(type="i32", const=True), "only a pointer or a tensor_map"),
        (with_parameter(type="i32", offset=4), "only a field takes `offset`"),
        (with_parameter(type="f32", values={"a": 1}), "only an integer takes `values`"),
        (with_parameter(type="f32", folded=True), "only an integer parameter"),
        (with_parameter(type="i32", unused=True), "only a pointer parameter"),
        (with_parameter(type="u8", shape=[1 << 40]), "CUDA allows 32764"),
        (with_parameter(type="tensor_map", format={"element": "x", "box": [8]}), "`format` needs"),
        (
            with_parameter(type="i32", derived={"parameter": "p", "property": "shape", "axis": 0}),
            "must name an earlier parameter",
        ),
        (with_fields({"bits": [30, 3]}), "lie within one i32"),
        (with_fields({"offset": 6}, size=8), "f0 ends past the 8 bytes"),
        (with_fields({}, {"offset": 2}), "f1 overlaps another field"),
        (with_fields({"bits": [0, 4]}, {"bits": [3, 4], "offset": 0}), "f1 overlaps"),
        (b"", "is empty"),
        (b"<html>Sign in</html>", "is a web page"),
        (b'{"name": "toy",}', "no trailing commas"),
        (json.dumps(document()).encode("utf-16"), "save it as UTF-8"),
        (b"[" * 200_000, "nests far deeper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_fault_has_its_own_message(data, message):
    assert message in refusal(data)


def test_all_faults_are_listed_at_once():
    message = refusal(document(entry("a", size=0), entry("b", extra=1), entry("c", op="")))
    assert [f"$.kernels[{index}]" in message for index in range(3)] == [True] * 3


def test_a_field_must_fit_its_struct_under_the_kernels_own_toolkit():
    fields = [{"name": "n", "type": "i32"}, {"name": "map", "type": "tensor_map"}]
    signatures = {"plain": [{"name": "p", "type": "struct", "size": 192, "fields": fields}]}
    read_manifest(json.dumps(document(entry(toolkit="12.8"), signatures=signatures)).encode())
    assert "map ends past" in refusal(document(entry(toolkit="13.0"), signatures=signatures))


def test_limits(monkeypatch):
    nested = {"name": "p", "type": "i32"}
    for _ in range(limits.STRUCT_DEPTH + 1):
        nested = {"name": "p", "type": "struct", "fields": [nested]}
    assert "deeper than the limit of 32" in refusal(with_parameter(**nested))
    assert "over the limit of 500000" in refusal(document(*[{}] * (limits.KERNELS + 1)))
    monkeypatch.setattr(limits, "DOCUMENT_BYTES", 10)
    assert "larger than the limit" in refusal(document())


def test_files_saved_on_windows_read_the_same(tmp_path):
    def windows(data):
        return json.dumps(data, indent=2).replace("\n", "\r\n").encode("utf-8-sig")

    assert read_manifest(windows(FULL)) == read_manifest(json.dumps(FULL).encode())
    (tmp_path / "quirks.json").write_bytes(windows({"quirks": FULL["quirks"]}))
    assert read_quirks(tmp_path / "quirks.json") == read_manifest(windows(FULL)).quirks


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"quirks": [], "quirks": []}', "'quirks' appears twice"),
        ('{"quirks": [{"id": "a", "reason": "", "match": {}}]}', "would hit every kernel"),
        ('{"quirks": [{"id": "a", "reason": "", "when": {"gpu": ["H100"]}}]}', "use gpu_model"),
        ('{"quirks": [{"id": "a", "reason": "", "when": {"gpu": "9.0"}}]}', "expected a list"),
        ('{"schema_version": 3, "quirks": []}', "upgrade cubin-loader"),
    ],
)
def test_a_bad_quirk_file_is_refused(tmp_path, text, message):
    (tmp_path / "quirks.json").write_text(text)
    with pytest.raises(ManifestError, match=message):
        read_quirks(tmp_path / "quirks.json")


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


@given(st.sampled_from(list(places(FULL))[1:]), JSON)
def test_any_edit_is_accepted_by_both_schemas_or_refused_in_printable_text(path, value):
    jsonschema = pytest.importorskip("jsonschema")
    edited = holder = json.loads(json.dumps(FULL))
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    try:
        read_manifest(json.dumps(edited).encode())
    except ManifestError as error:
        assert str(error).replace("\n", "").isprintable()
    else:
        jsonschema.validate(edited, json_schema())


@given(st.integers(0, len(json.dumps(FULL)) - 1))
def test_a_truncated_manifest_is_refused(length):
    assert refusal(json.dumps(FULL).encode()[:length])


def test_the_json_schema_takes_the_shipped_manifests_and_refuses_unknown_keys():
    jsonschema = pytest.importorskip("jsonschema")
    for name in ("example-1.0.json", "moe-0.1.0.json"):
        jsonschema.validate(json.loads((ROOT / "artifacts" / name).read_text()), json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document(entry(extra=1)), json_schema())
    assert manifest(entry()).label == "toy-1.0"


@pytest.mark.parametrize(
    ("changes", "path"),
    [
        *(({key: "a b"}, key) for key in ("op", "symbol", "signature", "target", "toolkit")),
        ({"op": "x" * 513}, "op"),
        ({"attributes": {"a b": 1}}, "attributes (a key)"),
        ({"attributes": {"a": "\x1b"}}, "attributes.a"),
    ],
)
def test_text_that_entries_repeat_is_checked_too(changes, path):
    with pytest.raises(ManifestError) as caught:
        read_manifest(json.dumps(document(entry("a"), entry("b", **changes))).encode())
    assert [problem.path for problem in caught.value.problems] == [f"$.kernels[1].{path}"]
