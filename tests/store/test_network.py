"""Fetching from real servers on loopback that misbehave."""

import datetime
import email.utils
import ipaddress
import logging
import lzma
import re
import socket
import time

import pytest
from support import server
from support.packs import get, write_toy

from cubin_loader import FetchError, Gpu, SettingsError, open_pack
from cubin_loader.store import download
from kernel_manifest.source_layout import compress

LOGIN_PAGE = server.content(b"\n<!DOCTYPE html><title>Sign in</title>" + b" " * 100_000)
WRONG_BYTES = server.content(compress(bytes(3000)))
PASSING = {
    "cut short": server.cut_short,
    "wrong bytes": WRONG_BYTES,
    "not xz": server.content(b"nonsense"),
    "login page": LOGIN_PAGE,
    "503": server.status(503),
    "hang up": server.hang_up,
}
SLOW = [server.stall, server.trickle_body, server.trickle_headers]


def through(toy, *mirrors, **settings):
    return open_pack(toy.path, sources=[getattr(m, "url", m) for m in mirrors], **settings)


def failure(pack, name="k0"):
    with pytest.raises(FetchError) as caught:
        get(pack, name)
    return str(caught.value)


@pytest.mark.parametrize("fault", PASSING.values(), ids=PASSING)
def test_a_fault_that_passes_is_retried(toy, serve, cache, fault):
    mirror = serve(toy.folder, once=[fault])
    assert get(through(toy, mirror)) == toy.cubins["k0"] == toy.cached(cache).read_bytes()
    assert len(mirror.blob_gets) == 2


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (server.cut_short, "cut short"),
        (WRONG_BYTES, "hash"),
        (LOGIN_PAGE, "web page"),
        (server.status(503), "HTTP 503"),
        (server.endless, "larger than"),
        (server.content(lzma.compress(bytes(1 << 23))), "3000 bytes"),
    ],
)
def test_a_fault_that_stays_is_named_and_caches_nothing(toy, serve, cache, fault, words):
    mirror = serve(toy.folder, always=fault)
    message = failure(through(toy, mirror))
    assert words in message and f"{mirror.url}/{toy.blob()}" in message
    assert not list(cache.rglob("*.cubin*"))


@pytest.mark.parametrize(
    "fault", [*PASSING.values(), server.status(404), server.status(403), *SLOW]
)
def test_the_next_mirror_is_tried_before_any_retry(toy, serve, fault):
    bad, good = serve(toy.folder, always=fault), serve(toy.folder)
    assert get(through(toy, bad, good, timeout=1)) == toy.cubins["k0"]
    assert len(bad.blob_gets) == len(good.blob_gets) == 1


def test_an_error_lists_what_each_source_answered(toy, serve, tmp_path):
    missing, denied = (serve(toy.folder, always=server.status(code)) for code in (404, 403))
    closed = f"http://127.0.0.1:{server.free_port()}"
    lines = failure(through(toy, missing, denied, closed, tmp_path / "nowhere")).splitlines()
    answers = ["HTTP 404", "HTTP 403", "Connection refused", "no such folder"]
    places = [missing.url, denied.url, closed, "nowhere"]
    for line, place, answer in zip(lines[1:5], places, answers, strict=True):
        assert place in line and answer in line
    assert len(missing.log) == len(denied.log) == 1


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_obeyed(toy, serve, as_date):
    when = email.utils.formatdate(time.time() + 2.5, usegmt=True) if as_date else 1
    mirror = serve(toy.folder, once=[server.status(429, Retry_After=when)])
    get(through(toy, mirror))
    assert mirror.log[1][3] - mirror.log[0][3] >= 1


@pytest.mark.parametrize("zone", ["UTC", "EAST-9", "WEST+8"])
@pytest.mark.parametrize(
    "form", ["%a, %d %b %Y %H:%M:%S GMT", "%A, %d-%b-%y %H:%M:%S GMT", "%a %b %e %H:%M:%S %Y"]
)
def test_each_form_of_a_date_means_utc(toy, serve, monkeypatch, zone, form):
    when = time.strftime(form, time.gmtime(time.time() + 1000))
    mirror = serve(toy.folder, always=server.status(429, Retry_After=when))
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            message = failure(through(toy, mirror))
    finally:
        time.tzset()
    assert 900 < int(re.search(r"retry after (\d+) s", message)[1]) <= 1000


@pytest.mark.parametrize("when", ["3600", "9" * 400, "Fri, 31 Dec 9999 23:59:59 GMT"])
def test_retry_after_past_the_deadline_is_not_waited_for(toy, serve, when):
    mirror = serve(toy.folder, always=server.status(429, Retry_After=when))
    assert "left no time to retry" in failure(through(toy, mirror))
    assert len(mirror.log) == 1


@pytest.mark.parametrize("when", ["soon", "-5", "Fri, 31 Dec 99999 23:59:59 GMT", "²"])
def test_a_senseless_retry_after_is_an_ordinary_retry(toy, serve, when):
    mirror = serve(toy.folder, once=[server.status(503, Retry_After=when)])
    assert get(through(toy, mirror)) == toy.cubins["k0"]


def test_retries_back_off_with_jitter(toy, serve, monkeypatch):
    waits = []
    monkeypatch.setattr(download, "FIRST_DELAY", 4)
    monkeypatch.setattr(download, "sleep", waits.append)
    for _ in range(5):
        failure(through(toy, serve(toy.folder, always=server.status(503))))
    waits = [seconds for seconds in waits if seconds]
    first, last = waits[0::3], waits[2::3]
    assert max(first) < 6 < min(last) and max(first) - min(first) > 0.05


@pytest.mark.parametrize("fault", SLOW)
def test_a_slow_server_ends_at_the_deadline(toy, serve, fault):
    assert "deadline" in failure(through(toy, serve(toy.folder, always=fault), timeout=0.4))


def test_a_dead_mirror_costs_its_delay_once(toy, serve):
    dead, good = serve(toy.folder, always=server.stall), serve(toy.folder)
    for name in ("k0", "k1"):
        get(through(toy, dead, good, timeout=1), name)
    assert (len(dead.log), len(good.log)) == (1, 2)


def test_so_does_the_only_mirror(toy, serve):
    dead = serve(toy.folder, always=server.stall)
    failure(through(toy, dead, timeout=0.3))
    assert "unreachable just now" in failure(through(toy, dead), "k1")
    assert len(dead.log) == 1


def test_a_warm_start_makes_no_request(toy, serve):
    mirror = serve(toy.folder)
    get(open_pack(toy.url(mirror)))
    assert [name for name, *_ in mirror.log] == [toy.path.name, toy.blob()]
    assert get(open_pack(toy.url(mirror))) == toy.cubins["k0"]
    assert len(mirror.log) == 2


def test_offline_opens_no_socket(toy, serve, monkeypatch, run):
    url = toy.url(serve(toy.folder))
    get(open_pack(url))
    with monkeypatch.context() as patch:
        patch.setenv("CUBIN_LOADER_OFFLINE", "1")
        for name in ("socket", "getaddrinfo"):
            patch.setattr(socket, name, lambda *_, **__: pytest.fail("it reached for the network"))
        assert get(open_pack(url)) == toy.cubins["k0"]
        message = failure(open_pack(url), "k1")
        for command in (["list", url], ["doctor"], ["verify", "--repair"]):
            assert run(*command).code == 0
        assert run("fetch", url, "--all").code == 1
    remedy = message.split("run: cubin-loader ")[1].splitlines()[0]
    assert run(*remedy.replace("'", "").split()).code == 0
    assert get(open_pack(url, offline=True), "k1") == toy.cubins["k1"]


def test_prefetching_is_parallel_on_kept_connections(tmp_path, serve):
    toy = write_toy(tmp_path / "many", ["sm_90"] * 120, size=100)
    mirror = serve(toy.folder, always=server.slow(0.02))
    assert len(through(toy, mirror).preload(device=Gpu("9.0"))) == len(mirror.blob_gets) == 120
    assert 1 < mirror.connections <= 16


def test_a_proxy(toy, serve, monkeypatch):
    proxy, behind = serve(toy.folder), f"http://127.0.0.1:{server.free_port()}"
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    assert get(through(toy, behind)) == toy.cubins["k0"]
    assert proxy.log[0][2] == f"{behind}/{toy.blob()}"
    monkeypatch.setenv("HTTP_PROXY", f"http://user:SECRET@127.0.0.1:{server.free_port()}")
    message = failure(through(toy, behind), "k1")
    assert "the proxy failed" in message and "SECRET" not in message


@pytest.fixture
def certificate(tmp_path):
    x509 = pytest.importorskip("cryptography.x509")
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    signed = draft.add_extension(address, False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    (path := tmp_path / "server.pem").write_bytes(signed.public_bytes(pem) + private)
    return path


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"])
def test_a_private_ca_and_a_token(toy, serve, certificate, monkeypatch, variable):
    mirror = serve(toy.folder, certificate=certificate)
    monkeypatch.setenv("CUBIN_LOADER_TOKENS", f"{mirror.host}=abc==")
    assert "set REQUESTS_CA_BUNDLE" in failure(through(toy, mirror))
    monkeypatch.setenv(variable, str(certificate))
    assert get(through(toy, mirror)) == toy.cubins["k0"]
    assert mirror.log[0][1]["Authorization"] == "Bearer abc=="


@pytest.mark.parametrize("login", ["", "user:SECRET@"])
def test_a_credential_goes_to_its_own_host_alone(toy, serve, login):
    second, third = serve(toy.folder, always=server.status(404)), serve(toy.folder)
    first = serve(toy.folder, always=server.status(302, Location=f"{second.url}/{toy.blob()}"))
    tokens = {third.host: "for https only"} | ({} if login else {first.url: "SECRET"})
    get(through(toy, f"http://{login}{first.host}", third, tokens=tokens))
    sent = ["Authorization" in mirror.log[0][1] for mirror in (first, second, third)]
    assert sent == [True, False, False]


@pytest.mark.parametrize(
    ("login", "token", "sent"),
    [("", "abc", "Bearer abc"), ("me:pw@", "", "Basic bWU6cHc="), ("", "", "Basic bjpw")],
)
def test_netrc_serves_only_where_no_credential_is_given(
    toy, serve, tmp_path, monkeypatch, login, token, sent
):
    (netrc := tmp_path / "netrc").write_text("machine 127.0.0.1 login n password p\n")
    monkeypatch.setenv("NETRC", str(netrc))
    mirror = serve(toy.folder, once=[server.status(302, Location=f"/{toy.blob()}")])
    get(through(toy, f"http://{login}{mirror.host}", tokens={mirror.url: token} if token else {}))
    assert [headers["Authorization"] for _, headers, *_ in mirror.log] == [sent, sent]


@pytest.mark.parametrize("fault", [server.status(401), server.hang_up, WRONG_BYTES, None])
def test_no_secret_is_shown_or_stored(toy, serve, run, monkeypatch, caplog, cache, tmp_path, fault):
    mirror, lock = serve(toy.folder, always=fault), tmp_path / "lock"
    url = toy.url(mirror).replace("//", "//user:SECRET@").replace("#", "?key=SECRET#")
    monkeypatch.setenv("CUBIN_LOADER_TOKENS", f"{mirror.url}=SECRET")
    monkeypatch.setenv("CUBIN_LOADER_SOURCES", f"http://user:SECRET@{mirror.host}?key=SECRET")
    caplog.set_level(logging.DEBUG, "cubin_loader")
    commands = (["fetch", url, "--all"], ["doctor"], ["cache"], ["lock", url, "--file", lock])
    shown = [str(run(*command)) for command in commands]
    stored = [str(path.read_bytes()) for path in (lock, *cache.rglob("*.json"))]
    assert "key=SECRET" in mirror.log[0][2] and caplog.text
    assert "SECRET" not in "".join([*shown, *stored, caplog.text])


@pytest.mark.parametrize(
    "settings",
    [
        {"tokens": "SECRET"},
        {"tokens": {"host": "SECRET\r\nX: 1"}},
        {"sources": "http://u:SECRET/@h"},
    ],
)
def test_nor_is_a_mistyped_one(toy, settings):
    with pytest.raises(SettingsError) as caught:
        open_pack(toy.path, **settings)
    assert "SECRET" not in str(caught.value)
