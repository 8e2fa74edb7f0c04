"""oci://, against a real registry on loopback, and a mock for logins by token."""

import base64
import json
from functools import partial
from urllib.parse import parse_qs, urlsplit

import pytest
import requests
from support import server
from support.packs import in_a_child

from cubin_loader import FetchError, Gpu, open_pack
from kernel_manifest.source_layout import digest

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
provider = pytest.importorskip("oras.provider")
HTPASSWD = (
    "me:$2b$04$GiwD23xEyYgjR/gaueyoRezJLg57pnAMXdC5RBLiDVzSOuZUAYWBi\n"  # the password is "pw"
)


@pytest.fixture(autouse=True)
def no_logins(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("DOCKER_CONFIG", "ORAS_USER", "ORAS_PASS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def registry(launch, tmp_path):
    def start(**more):
        port = server.free_port()
        settings = {
            "version": "0.1",
            "log": {"level": "error", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(tmp_path / "registry")}},
            "http": {"addr": f"127.0.0.1:{port}"},
        }
        (path := tmp_path / "registry.yml").write_text(json.dumps(settings | more))
        return launch("docker-registry", ["serve", path], port, OTEL_TRACES_EXPORTER="none")

    return start


def docker_login(folder, host):
    folder.mkdir()
    login = {"auth": base64.b64encode(b"me:pw").decode()}
    (folder / "config.json").write_text(json.dumps({"auths": {host: login}}))


@pytest.mark.heavy
def test_a_round_trip_that_other_clients_can_pull(registry, round_trip, chosen, tmp_path):
    host = registry()
    location = round_trip(f"oci+http://{host}/team.a/packs")
    in_a_child(open_pack(location, cache=tmp_path / "e").select("op", device=Gpu("9.0")).fetch)
    tags = requests.get(f"http://{host}/v2/team.a/packs/tags/list").json()["tags"]
    assert tags == ["small-1.0"]
    client = provider.Registry(insecure=True)
    client.pull(f"{host}/team.a/packs:small-1.0", outdir=str(tmp_path / "pulled"))
    assert chosen(tmp_path / "pulled", cache=tmp_path / "f", trust="any") == "next"


@pytest.mark.heavy
def test_a_login_and_a_local_version(registry, small, run, chosen, tmp_path, monkeypatch):
    (users := tmp_path / "users").write_text(HTPASSWD)
    host = registry(auth={"htpasswd": {"realm": "test", "path": str(users)}})
    small.write_text(json.dumps(json.loads(small.read_text()) | {"version": "1.0+cu13"}))
    for login in ("", "me:SECRET@"):
        said = run("publish", small, "--to", f"oci+http://{login}{host}/packs").err
        assert "HTTP 401" in said and "docker login" in said and "SECRET" not in said
    location = run("publish", small, "--to", f"oci+http://me:pw@{host}/packs").out.strip()
    with pytest.raises(FetchError, match="docker login"):
        open_pack(location)
    docker_login(tmp_path / "docker", host)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    assert chosen(location) == "best"


@pytest.mark.heavy
def test_what_is_not_ours_or_not_whole(registry, site, run, tmp_path, monkeypatch):
    host = registry()
    monkeypatch.chdir(tmp_path)
    provider.Registry(insecure=True).push(f"{host}/other:small-1.0", files=[str(site.path)])
    assert "not a pack" in run("publish", site.path, "--to", f"oci+http://{host}/other").err
    location = run("publish", site.path, "--to", f"oci+http://{host}/packs").out.strip()
    [layer] = (tmp_path / "registry").rglob(f"{digest(site.signature.read_bytes())}/data")
    export = ("bundle", "export", location, "--all", "-o", tmp_path / "b")
    layer.write_bytes(layer.read_bytes().swapcase())
    assert "does not match its digest" in run(*export).err
    layer.unlink()
    assert "lost this layer" in run(*export).err


@pytest.mark.heavy
def test_a_layer_that_cannot_be_read_is_not_overwritten(registry, small, run, serve, tmp_path):
    """A registry sends its readers on to a store, which a firewall may close."""
    store = serve(tmp_path / "nothing", always=server.status(403), faulty="")
    redirect = {"name": "redirect", "options": {"baseurl": store.url}}
    host = registry(middleware={"storage": [redirect]})
    layers = partial(
        requests.get,
        f"http://{host}/v2/packs/manifests/small-1.0",
        headers={"Accept": "application/vnd.oci.image.manifest.v1+json"},
    )
    publish = ("publish", small, "--to", f"oci+http://{host}/packs")
    assert run(*publish).code == 0
    before = layers().json()["layers"]
    small.write_text(json.dumps(json.loads(small.read_text()) | {"description": "Changed"}))
    assert "HTTP 403" in run(*publish).err and layers().json()["layers"] == before


class TokenRegistry:
    """Serves one artifact, to a token from its own realm that is good for one request."""

    def __init__(self, folder):
        self.files = {
            str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")
        }
        self.good, self.logins = {"Bearer given"}, []

    def __call__(self, handler, _):
        url, sent = urlsplit(handler.path), handler.headers["Authorization"]
        if url.path == "/token":
            assert parse_qs(url.query)["scope"] == ["repository:packs:pull"]
            self.logins.append(sent)
            self.good.add(f"Bearer {len(self.logins)}")
            return handler.answer(200, json.dumps({"token": str(len(self.logins))}).encode())
        if sent not in self.good:
            realm = f'realm="http://{handler.headers["Host"]}/token",scope="repository:packs:pull"'
            return handler.answer(401, WWW_Authenticate=f"Bearer {realm}")
        self.good -= {sent} - {"Bearer given"}
        layers = [
            {
                "mediaType": "any",
                "digest": f"sha256:{digest(data)}",
                "size": len(data),
                "annotations": {"org.opencontainers.image.title": name},
            }
            for name, data in self.files.items()
        ]
        config = layers[0] | {"mediaType": "application/vnd.cubin-loader.pack.config.v1+json"}
        served = {f"sha256:{digest(data)}": data for data in self.files.values()}
        served["small-1.0"] = json.dumps({"config": config, "layers": layers}).encode()
        return server.serve(handler, served.get(url.path.rpartition("/")[2]))


@pytest.mark.parametrize("login", ["none", "docker", "token"])
def test_tokens_are_got_and_renewed(site, serve, chosen, tmp_path, login):
    mock = TokenRegistry(site.path.parent)
    mirror = serve(tmp_path / "nothing", always=mock, faulty="")
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login n password p\n" * (login != "none"))
    if login == "docker":
        docker_login(tmp_path / ".docker", mirror.host)
    location = site.pinned.replace(site.mirror.url, f"oci+http://{mirror.host}/packs")
    assert chosen(location, tokens={mirror.url: "given"} if login == "token" else {}) == "best"
    assert set(mock.logins) == {"none": {None}, "docker": {"Basic bWU6cHc="}, "token": set()}[login]


@pytest.mark.parametrize(
    ("fault", "repository", "words"),
    [
        (server.stall, "packs", "in time"),
        (server.status(500), "packs", "HTTP 500"),
        (server.status(401), "packs", "docker login"),
        (server.content(b"<html>"), "packs", "not an OCI manifest"),
        (None, "Packs:tag", "oci://HOST/REPOSITORY"),
    ],
)
def test_a_bad_answer_is_named_within_the_deadline(toy, serve, fault, repository, words):
    mirror = serve(toy.folder, always=fault, faulty="")
    with pytest.raises(FetchError, match=words):
        open_pack(
            toy.url(mirror).replace(mirror.url, f"oci+{mirror.url}/{repository}"), timeout=0.5
        )
