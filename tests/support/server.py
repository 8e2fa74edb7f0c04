"""A web server on loopback that serves a folder, and misbehaves on request."""

import socket
import ssl
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        mirror = self.server.mirror
        name = unquote(urlsplit(self.path).path).lstrip("/")  # a proxy is sent the whole URL
        mirror.requests.append(self)
        mirror.log.append((name, dict(self.headers), self.path, time.monotonic()))
        path = mirror.folder / name
        body = path.read_bytes() if path.is_file() else None
        fault = None
        if name.startswith(mirror.faulty):
            fault = mirror.once.pop(0) if mirror.once else mirror.always
        with suppress(OSError):
            (fault or serve)(self, body)

    def do_POST(self):
        self.sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.do_GET()

    do_PUT = do_POST

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def pause(self, seconds):
        """True if the server has been stopped meanwhile."""
        return self.server.mirror.stopped.wait(seconds)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *arguments):
        pass  # clients hang up on purpose


class Mirror:
    """Faults apply to blobs: first each of `once`, then `always`."""

    def __init__(self, folder, once=(), always=None, faulty="blobs/", certificate=None):
        self.folder, self.once, self.always, self.faulty = folder, list(once), always, faulty
        self.requests, self.log, self.stopped = [], [], threading.Event()
        self._server = Server(("127.0.0.1", 0), Handler)
        self._server.mirror = self
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http{'s' * bool(certificate)}://{self.host}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def blob_gets(self):
        return [name for name, *_ in self.log if name.startswith("blobs/")]

    @property
    def connections(self):
        return len(set(self.requests))

    def stop(self):
        self.stopped.set()
        self._server.shutdown()
        self._server.server_close()
        for handler in self.requests:
            with suppress(OSError):
                handler.connection.shutdown(socket.SHUT_RDWR)


def serve(handler, body):
    handler.answer(404) if body is None else handler.answer(200, body)


def status(code, **headers):
    return lambda handler, body: handler.answer(code, **headers)


def content(data):
    return lambda handler, body: handler.answer(200, data)


def slow(seconds):
    return lambda handler, body: handler.pause(seconds) or serve(handler, body)


def cut_short(handler, body):
    handler.answer(200, body[: len(body) // 2], Content_Length=len(body))
    handler.close_connection = True


def hang_up(handler, body):
    handler.close_connection = True


def stall(handler, body):
    handler.pause(600)


def trickle_body(handler, body):
    handler.answer(200, Content_Length=len(body))
    for byte in body:
        if handler.pause(0.1):
            return
        handler.wfile.write(bytes([byte]))


def trickle_headers(handler, body):
    handler.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
    while not handler.pause(0.1):
        handler.wfile.write(b"x")


def endless(handler, body):
    handler.answer(200, Content_Length=1 << 40)
    while not handler.pause(0):
        handler.wfile.write(bytes(1 << 16))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
