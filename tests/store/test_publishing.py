"""Publishing to folders, wheels and real servers."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest
from support.server import free_port

from cubin_loader import FetchError, Gpu, open_pack
from cubin_loader.store.sources import Folder
from kernel_manifest.source_layout import blob_file

H100 = Gpu("9.0")
NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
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


@contextmanager
def running(command, port):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with (
                    suppress(ConnectionRefusedError),
                    socket.create_connection(("127.0.0.1", port)),
                ):
                    break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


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


@pytest.mark.skipif(not NGINX, reason="needs nginx")
def test_nginx(example_copy, run, tmp_path):
    pinned = run("publish", example_copy, "--to", tmp_path / "site").out.strip().split("/")[-1]
    port, settings = free_port(), tmp_path / "nginx.conf"
    settings.write_text(NGINX_SETTINGS.replace("PORT", str(port)))
    with running([NGINX, "-p", tmp_path, "-c", settings, "-e", "stderr"], port) as url:
        with pytest.raises(FetchError, match="HTTP 401"):
            open_pack(f"{url}/{pinned}")
        assert len(open_pack(f"{url}/{pinned}", tokens={url: "letmein"}).preload(device=H100)) == 5
    assert len(open_pack(f"{url}/{pinned}").preload(device=H100)) == 5


@pytest.mark.skipif(not shutil.which("moto_server"), reason="needs moto's S3 server")
def test_s3(example_copy, run, monkeypatch):
    s3fs, port = pytest.importorskip("s3fs"), free_port()
    with running(["moto_server", "-H", "127.0.0.1", "-p", str(port)], port) as url:
        for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
            monkeypatch.setenv(f"AWS_{name}", "test")
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        s3fs.S3FileSystem().mkdir("packs")
        command = ("publish", example_copy, "--to", "s3://packs/team")
        location = run(*command).out.strip()
        assert run("fetch", location, "--all").code == run(*command).code == 0
        rename_pack(example_copy, description="Changed")
        assert "already published" in run(*command).err
        assert "no such object" in run("list", f"s3://packs/x-1.json#sha256={'0' * 64}").err
    assert open_pack(location, offline=True).preload(device=H100)
