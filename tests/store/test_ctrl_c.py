"""Ctrl-C ends every long wait, even if its signal fails to wake the main thread."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from support import server

from cubin_loader.store.cache import Cache
from kernel_manifest.source_layout import digest

# interrupt_main marks the signal as pending and wakes no one, like one that comes just too early.
PRELUDE = """
import _thread, os, signal, threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)
interrupt = threading.Timer(0.3, _thread.interrupt_main).start
"""
COMMAND = """
from cubin_loader.cli import main
threading.Thread(target=lambda: os.read(0, 1) and interrupt(), daemon=True).start()
main()
"""
AFTER_A_FAULT = """
from types import SimpleNamespace
from cubin_loader.store.parallel import for_each_cubin
both = threading.Barrier(2)
def work(kernel):
    both.wait()
    if kernel.sha256 == "faulty":
        raise ValueError
    interrupt()
    time.sleep(3600)
for_each_cubin([SimpleNamespace(sha256=name) for name in ("faulty", "slow")], work, None)
"""
WAITS = {
    "a cubin": {"always": server.stall},
    "a lock": {"always": server.stall},
    "the manifest": {"always": server.stall, "faulty": "toy"},
    "a retry": {"always": server.status(503, Retry_After=600), "faulty": "toy"},
}


@pytest.mark.parametrize("waits_for", WAITS)
@pytest.mark.parametrize("wakes", [True, False])
def test_ctrl_c_does_not_wait_for_the_timeout(toy, serve, cache, waits_for, wakes):
    mirror = serve(toy.folder, **WAITS[waits_for])
    with ExitStack() as stack:
        if waits_for == "a lock":
            stack.enter_context(Cache(cache).lock(digest(toy.cubins["k0"]), 1))
        process = subprocess.Popen(
            [sys.executable, "-c", PRELUDE + COMMAND, "fetch", toy.url(mirror), "--all"],
            env=os.environ | {"CUBIN_LOADER_TIMEOUT": "3600"},
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        stack.callback(process.kill)
        while process.poll() is None and not any(
            name.startswith(mirror.faulty) for name, *_ in mirror.log
        ):
            time.sleep(0.02)
        if wakes:
            process.send_signal(signal.SIGINT)
        said = process.communicate(b"" if wakes else b"now\n", timeout=60)[1]
    assert process.returncode == 130 and b"Traceback" not in said


def test_ctrl_c_does_not_wait_for_the_other_cubins_after_a_fault():
    command = [sys.executable, "-c", PRELUDE + AFTER_A_FAULT]
    assert subprocess.run(command, capture_output=True, timeout=60).returncode == -signal.SIGINT
