"""Finds nvcc, runs it reproducibly, and refuses what ptxas only mentions."""

import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cubin_loader.errors import BuildError

# ptxas reports these as information, and exits 0.
_DEFECTS = {
    r"C75(10|17|19)\b|instructions are serialized": "has wgmma instructions that ptxas serialized",
    r"C7508\b": "has a setmaxnreg that ptxas ignored; give it __launch_bounds__(threads, 1)",
}
_SPILL = re.compile(r".*\b[1-9]\d* bytes spill (stores|loads).*")
_AMBIENT_FLAGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: str  # such as 13.0.88

    @classmethod
    def at(cls, path: Path) -> "Nvcc":
        try:
            said = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        except OSError as error:
            raise BuildError(f"cannot run {path}: {error.strerror}") from None
        if not (found := re.search(r", V(\d+\.\d+\.\d+)", said)):
            raise BuildError(f"{path} is not nvcc: its --version names no CUDA release")
        return cls(Path(shutil.which(path) or path).absolute(), found[1])

    @classmethod
    def find(cls) -> "Nvcc":
        """The `build` extra's compiler, or else the one on PATH."""
        package = importlib.util.find_spec("nvidia")
        for folder in (package and package.submodule_search_locations) or ():
            if (path := Path(folder, "cu13", "bin", "nvcc")).is_file():
                return cls.at(path)
        if on_path := shutil.which("nvcc"):
            return cls.at(Path(on_path))
        raise BuildError(
            "nvcc was not found. Install cubin-loader with its `build` extra, "
            "or put a CUDA toolkit's nvcc on PATH"
        )

    def run(self, name: str, options: Sequence[str | Path], folder: Path) -> str:
        """Returns what the tools said. `name` is the kernel to blame if they fail."""
        done = subprocess.run(
            [self.path, *options],
            cwd=folder,
            env={k: v for k, v in os.environ.items() if k not in _AMBIENT_FLAGS},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode:
            raise BuildError(f"nvcc failed on {name}:\n{done.stdout.strip()}")
        return done.stdout


def check_report(name: str, report: str) -> None:
    for pattern, defect in _DEFECTS.items():
        if lines := [line for line in report.splitlines() if re.search(pattern, line)]:
            raise BuildError(f"{name} {defect}:\n  {lines[0].strip()}")


def check_spills(name: str, symbol: str, report: str) -> None:
    """Looks at one kernel's part of the report, which covers the functions that it calls."""
    for part in report.split("Compiling entry function '"):
        if part.startswith(f"{symbol}'") and (spill := _SPILL.search(part)):
            raise BuildError(
                f"{name} spills registers; use fewer, raise its limit, or give it "
                f"allow_spills = true:\n  {spill[0].strip()}"
            )
