"""S3, against moto's server on loopback and with dummy credentials."""

import os

import pytest
from support.packs import in_a_child
from support.server import free_port

from cubin_loader import Gpu, open_pack

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]


@pytest.fixture
def s3fs(launch, monkeypatch):
    s3fs, port = pytest.importorskip("s3fs"), free_port()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "ACCESS_KEY_ID": "test",
        "SECRET_ACCESS_KEY": "test",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
        "ENDPOINT_URL": f"http://127.0.0.1:{port}",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    launch("moto_server", ["-H", "127.0.0.1", "-p", str(port)], port)
    s3fs.S3FileSystem.clear_instance_cache()
    s3fs.S3FileSystem().mkdir("packs")
    return s3fs


def test_a_round_trip_and_a_fork(s3fs, round_trip, tmp_path):
    pack = open_pack(round_trip("s3://packs/team"), cache=tmp_path / "empty")
    best, following = pack.candidates("op", device=Gpu("9.0"))
    assert best.fetch()
    in_a_child(following.fetch)


def test_publishing_needs_no_right_to_list(s3fs, small, keys, run, chosen, monkeypatch, tmp_path):
    """Without s3:ListBucket, S3 answers 403 for a key that is not there. moto does not."""
    real, may_read = s3fs.S3FileSystem._cat_file, [True]

    async def cat_file(self, path, **options):
        try:
            data = await real(self, path, **options)
        except FileNotFoundError:
            data = None
        if data is None or not may_read:
            raise PermissionError("Access Denied")
        return data

    monkeypatch.setattr(s3fs.S3FileSystem, "_cat_file", cat_file)
    s3fs.S3FileSystem.clear_instance_cache()
    command, signers = ("publish", small, "--to", "s3://packs"), [keys("a"), keys("b")]
    assert [run(*command, "--sign", key.private).code for key in signers] == [0, 0]
    monkeypatch.setenv("CUBIN_LOADER_KEYS", str(signers[0].public))
    assert run("fetch", url := f"s3://packs/{small.name}", "--all").code == 0

    small.write_text(small.read_text() + " ")
    assert "already published" in run(*command).err
    may_read.clear()
    for options in ((), ("--sign", signers[0].private)):
        assert "is there, and cannot be read" in run(*command, *options).err
    may_read.append(True)
    assert chosen(url, keys=signers[1].public, cache=tmp_path / "empty") == "best"
