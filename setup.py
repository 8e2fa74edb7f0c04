"""The C extension. Everything else is in pyproject.toml."""

import re
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel


class ManylinuxWheel(bdist_wheel):
    """The extension links to glibc alone, so the newest symbol that it needs decides the tag."""

    def get_tag(self) -> tuple[str, str, str]:
        python, abi, platform = super().get_tag()
        built = Path(self.get_finalized_command("build").build_lib).glob("cubin_loader/*.so")
        needed = [
            int(n) for path in built for n in re.findall(rb"GLIBC_2\.(\d+)", path.read_bytes())
        ]
        if needed and platform.startswith("linux_"):
            platform = platform.replace("linux", f"manylinux_2_{max(17, *needed)}")
        return python, abi, platform


setup(
    ext_modules=[
        Extension(
            "cubin_loader._launcher",
            sources=sorted(map(str, Path("csrc_launcher").glob("*.c"))),
            depends=sorted(map(str, Path("csrc_launcher").glob("*.h"))),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=["-std=gnu11", "-O2", "-g0", "-Wall", "-fvisibility=hidden"],
            libraries=["m"],
            py_limited_api=True,
        )
    ],
    cmdclass={"bdist_wheel": ManylinuxWheel},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
