"""Publishing to folders, wheels and a real web server."""

import json
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from packaging.metadata import Metadata
from packaging.utils import canonicalize_name, parse_wheel_filename
from support.server import free_port

from cubin_loader import FetchError, Gpu, open_pack
from cubin_loader.cli.releasing import open_as_author
from cubin_loader.store import publishing
from cubin_loader.store.sources import Folder
from kernel_manifest.source_layout import blob_file

H100 = Gpu("9.0")
NGINX_SETTINGS = """
daemon off; master_process off; pid pid; events {}
http {
  access_log access.log; gzip on; gzip_types *;
  client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;
  uwsgi_temp_path t; scgi_temp_path t;
  server {
    listen 127.0.0.1:PORT; root site;
    if ($http_authorization != "Bearer letmein") { return 401; }
  }
}
"""


def rename_pack(manifest, **changes):
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))


def test_blobs_go_before_the_manifest(example_copy, run, tmp_path, monkeypatch):
    written, write = [], Folder.write
    monkeypatch.setattr(
        Folder,
        "write",
        lambda self, name, *a, **k: written.append(name) or write(self, name, *a, **k),
    )
    result = run("publish", example_copy, "--to", tmp_path / "site")
    assert written[-2:] == ["example-1.0.qualified.json", example_copy.name]
    assert open_pack(result.out.strip()).preload(device=H100)


def test_a_published_version_never_changes(example_copy, run, tmp_path):
    command = ("publish", example_copy, "--to", tmp_path / "site")
    assert run(*command).code == run(*command).code == 0
    before = example_copy.read_bytes()
    rename_pack(example_copy, description="Changed")
    result = run(*command)
    assert (result.code, "Raise the version" in result.err) == (1, True)
    assert (tmp_path / "site" / example_copy.name).read_bytes() == before


def test_an_incomplete_pack_is_not_published(example_copy, run, tmp_path):
    pack = open_pack(example_copy)
    pack.preload(device=Gpu("8.0"))  # the cache must not hide the gap
    (example_copy.parent / blob_file(pack.select("add", device=Gpu("8.0")).entry.sha256)).unlink()
    assert run("publish", example_copy, "--to", tmp_path / "site").code == 1
    assert not (tmp_path / "site").exists()


def test_a_wheel_is_found_by_name(example_copy, run, tmp_path, monkeypatch):
    rename_pack(example_copy, name="my-pack")
    wheel = run("publish", example_copy, "--wheel", tmp_path / "dist").out.strip()
    install = ["pip", "install", "--quiet", "--no-index", "--target", tmp_path / "site", wheel]
    subprocess.run([sys.executable, "-m", *install], check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert len(open_pack("my-pack").preload(device=H100)) == 5


def test_every_pack_name_gives_a_valid_wheel_of_its_own(small, run, tmp_path):
    projects = set()
    for name in (names := ["a", "a_", "a__", "a_b", "a__b", "a_-b"]):
        rename_pack(small, name=name)
        wheel = Path(run("publish", small, "--wheel", tmp_path).out.strip())
        project, *_ = parse_wheel_filename(wheel.name)
        assert canonicalize_name(metadata_of(wheel).name, validate=True) == project
        projects.add(project)
    assert len(projects) == len(names) and {"cubin-pack-a", "cubin-pack-a-b"} < projects


def metadata_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        [name] = [name for name in archive.namelist() if name.endswith("/METADATA")]
        return Metadata.from_email(archive.read(name), validate=True)


def test_a_wheel_carries_its_licence(small, run, tmp_path):
    texts = {"LICENSE": "© Zoë\n", "NOTICE.txt": "Notice\n"}
    rename_pack(small, schema_version=2, license="MIT OR Apache-2.0", license_files=texts)
    wheel = run("publish", small, "--wheel", tmp_path).out.strip()
    metadata = metadata_of(wheel)
    assert (metadata.license_expression, metadata.license_files) == ("MIT OR Apache-2.0", [*texts])
    info = zipfile.Path(wheel, "cubin_pack_small-1.0.dist-info/")
    for name, text in texts.items():
        assert (info / "licenses" / name).read_text("utf-8") == text
        assert f"/licenses/{name},sha256=" in (info / "RECORD").read_text()


def test_a_wheel_never_changes(small, run, tmp_path):
    command = ("publish", small, "--wheel", tmp_path)
    wheel = Path(run(*command).out.strip())
    before = wheel.read_bytes()
    assert run(*command).code == 0
    rename_pack(small, description="Changed")
    assert "Raise the version" in run(*command).err and wheel.read_bytes() == before


def test_a_folder(round_trip, tmp_path):
    round_trip(tmp_path / "site")


def test_signers_who_publish_at_once_all_keep_their_signatures(small, keys, tmp_path):
    signers, (opened, settings) = [keys(f"k{n}") for n in range(6)], open_as_author(str(small))
    releases = [publishing.prepare(opened, [key.private], settings) for key in signers]
    with ThreadPoolExecutor(len(signers)) as pool:
        list(pool.map(lambda r: publishing.publish(r, Folder(tmp_path / "s"), settings), releases))
    for key in signers:
        assert open_pack(tmp_path / "s", trust="signed", keys=key.public).manifest.name == "small"


@pytest.mark.parametrize("size", [1, 2000])
def test_a_wrong_size_is_called_that(small, run, size):
    manifest = json.loads(small.read_text())
    kernel = manifest["kernels"][0]
    if size == 1:  # so that even the compressed file is over what that size allows
        blob = small.parent / blob_file(kernel["sha256"])
        blob.write_bytes(blob.read_bytes() + bytes(8192))
    rename_pack(small, kernels=[kernel | {"size": size}])
    assert f"`size` in the manifest is {size} bytes" in run("fetch", small, "--all").err
    [problem] = json.loads(run("validate", small, "--json").out)["problems"]
    assert problem["path"] == "$.kernels[0].size"


@pytest.mark.heavy
def test_nginx(example_copy, run, tmp_path, launch):
    pinned = run("publish", example_copy, "--to", tmp_path / "site").out.strip().split("/")[-1]
    port, settings = free_port(), tmp_path / "nginx.conf"
    settings.write_text(NGINX_SETTINGS.replace("PORT", str(port)))
    url = "http://" + launch("nginx", ["-p", tmp_path, "-c", settings, "-e", "stderr"], port)
    with pytest.raises(FetchError, match="HTTP 401"):
        open_pack(f"{url}/{pinned}")
    assert len(open_pack(f"{url}/{pinned}", tokens={url: "letmein"}).preload(device=H100)) == 5
    assert len(open_pack(f"{url}/{pinned}").preload(device=H100)) == 5
