"""The C extension. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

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
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
