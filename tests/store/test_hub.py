"""hf://, with the real client and a mock of the Hub's API on loopback."""

import base64
import hashlib
import json
import re
import threading
from urllib.parse import unquote, urlsplit

import pytest
from support import server
from support.packs import in_a_child

from cubin_loader import FetchError, Gpu, open_pack

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|content=).*:DeprecationWarning")
ROUTE = re.compile(
    r"/(?:api/)?(?:models/|datasets/)?(?P<repository>[^/]+/[^/]+)"
    r"(?:/(?P<verb>resolve|revision|preupload|commit)/(?P<branch>[^/]+)(?:/(?P<path>.+))?)?"
)


class MockHub:
    """One private repository. Its xz files go through Git LFS, and its .gitignore has `*.sig`."""

    def __init__(self):
        self.files, self.objects, self.commits, self.fault = {}, {}, [], lambda *request: False

    @property
    def head(self):
        return f"{len(self.commits):040x}"

    def __call__(self, handler, _):
        path = urlsplit(handler.path).path
        if self.fault(handler, path):
            return None
        if path.startswith("/lfs/"):
            self.objects[hashlib.sha256(handler.sent).hexdigest()] = handler.sent
            return handler.answer(200)
        route = ROUTE.fullmatch(path.removesuffix(".git/info/lfs/objects/batch"))
        if not route:
            return handler.answer(404)
        if route["repository"] != "Team/packs" or handler.headers["Authorization"] != "Bearer abc":
            return handler.answer(401, X_Error_Code="RepoNotFound")
        if route["verb"] == "resolve":
            data = self.files.get((route["branch"], unquote(route["path"])))
            missing = {"X_Error_Code": "EntryNotFound"}
            return handler.answer(200, data) if data else handler.answer(404, **missing)
        verb = "batch" if path.endswith("/batch") else route["verb"] or "revision"
        answer = getattr(self, verb)(handler, route["branch"])
        return handler.answer(412 if "error" in answer else 200, json.dumps(answer).encode())

    def revision(self, handler, branch):
        return {"id": "Team/packs", "sha": self.head}

    def preupload(self, handler, branch):
        asked = json.loads(handler.sent)
        files = [
            {
                "path": file["path"],
                "uploadMode": "lfs" if file["path"].endswith(".xz") else "regular",
                "shouldIgnore": file["path"].endswith(".sig") and not asked.get("gitIgnore"),
            }
            for file in asked["files"]
        ]
        return {"files": files}

    def batch(self, handler, branch):
        upload = {"actions": {"upload": {"href": f"http://{handler.headers['Host']}/lfs/put"}}}
        return {"objects": [each | upload for each in json.loads(handler.sent)["objects"]]}

    def commit(self, handler, branch):
        header, *files = (json.loads(line)["value"] for line in handler.sent.splitlines())
        if header["parentCommit"] != self.head:
            return {"error": "A commit has happened since."}
        for file in files:
            data = self.objects[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
            self.files[branch, file["path"]] = data
        self.commits.append(header["summary"])
        url = f"http://{handler.headers['Host']}/Team/packs/commit/{self.head}"
        return {"commitUrl": url, "commitOid": self.head}


@pytest.fixture
def hub(serve, tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    mirror = serve(tmp_path / "nothing", always=(hub := MockHub()), faulty="")
    for name, value in {
        "ENDPOINT": mirror.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": mirror.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_TOKEN_PATH": str(tmp_path / "no token"),
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", "abc")
    hub.mirror = mirror
    return hub


@pytest.mark.parametrize(
    ("place", "file"),
    [
        ("hf://Team/packs", ("main", "small-1.0.json")),
        ("hf://datasets/Team/packs@stable/a/b", ("stable", "a/b/small-1.0.json")),
    ],
)
def test_a_round_trip_in_one_commit_for_each_change(hub, round_trip, small, place, file):
    round_trip(place)
    assert hub.files[file] == small.read_bytes()
    assert hub.commits == ["Publish small-1.0"] * 3 + ["Revoke kernels of small-1.0"]
    assert not [name for name, *_ in hub.mirror.log if "/tree/" in name]


def test_tokens_and_a_fork(hub, small, run, monkeypatch):
    location = run("publish", small, "--to", "hf://Team/packs").out.strip()
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(FetchError, match=r"no such repository.*HF_TOKEN"):
        open_pack(location)
    assert "HF_TOKEN" in run("publish", small, "--to", "hf://Team/packs").err
    pack = open_pack(location, tokens={hub.mirror.url: "abc"})
    in_a_child(pack.select("op", device=Gpu("9.0")).fetch)


def test_a_rival_commit_is_not_overwritten(hub, small, run):
    hub.fault = lambda handler, path: "/preupload/" in path and hub.commits.append("A rival's")
    assert "run the command again" in run("publish", small, "--to", "hf://Team/packs").err
    assert not hub.files


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (server.status(404), "HTTP 404"),
        (lambda handler, _: handler.pause(1.5) or handler.answer(404), "in time"),
    ],
)
def test_only_the_hubs_own_word_means_unsigned(
    hub, small, run, tmp_path, monkeypatch, fault, words
):
    location = run("publish", small, "--to", "hf://Team/packs").out.strip()
    hub.fault = lambda handler, path: path.endswith(".sig") and (fault(handler, None) or True)
    open_pack(location)
    monkeypatch.setenv("CUBIN_LOADER_TIMEOUT", "1")
    said = run("bundle", "export", location, "--all", "-o", tmp_path / "b").err
    assert "cannot tell" in said and words in said
    for thread in threading.enumerate():  # or it would go on into other tests
        if thread.name == "cubin-loader download":
            thread.join(5)


@pytest.mark.parametrize("file", ["small-1.0.json", "small-1.0.json.sig"])
def test_a_file_that_cannot_be_read_is_not_overwritten(hub, small, keys, run, file):
    publish = ("publish", small, "--to", "hf://Team/packs", "--sign")
    assert run(*publish, keys("first").private).code == 0
    hub.fault = lambda handler, path: path.endswith(file) and (handler.answer(403) or True)
    assert "HTTP 403" in run(*publish, keys("second").private).err and len(hub.commits) == 1


def test_an_address_with_no_repository(hub, small, run):
    assert "hf://OWNER/NAME" in run("publish", small, "--to", "hf://Team").err
    hub.fault = lambda handler, path: handler.answer(200, b"<html>") or True
    assert "not the Hub's" in run("publish", small, "--to", "hf://Team/packs").err
