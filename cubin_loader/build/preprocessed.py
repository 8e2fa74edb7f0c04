"""What the build reads from a preprocessed source."""

import os
import re

# A line marker with the flag 1 opens a file, and the flag 3 marks the system's.
_OPENED = re.compile(rb'^# \d+ "((?:[^"\\\n]|\\.)*)" 1( 3)?', re.MULTILINE)


def toolkit_headers(text: bytes) -> bytes:
    """The folder of cuda_runtime.h, which nvcc includes before all else."""
    paths = (found[1] for found in _OPENED.finditer(text))
    return next(p for p in paths if p.endswith(b"/cuda_runtime.h")).removesuffix(b"cuda_runtime.h")


def opened_files(text: bytes) -> set[str]:
    """Every file that was read, but for the system's headers."""
    return {
        os.path.normpath(os.fsdecode(re.sub(rb"\\(.)", rb"\1", path)))
        for path, system in _OPENED.findall(text)
        if not (system and path.startswith(b"/"))
    }


def defines_device_variable(text: bytes, name: str) -> bool:
    space = rb"__attribute__\(\((?:device|constant)\)\)"
    definition = rb"[^;(){}=]*\b%b\b\s*(?:^#.*\s*)*[={]" % re.escape(name.encode())
    return name.isidentifier() and bool(re.search(space + definition, text, re.MULTILINE))
