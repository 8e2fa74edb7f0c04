"""Writes a pack as a wheel that holds no code. Its entry point only names a source folder."""

import base64
import hashlib
import re
from pathlib import Path

from cubin_loader.files import write_atomically
from cubin_loader.store.bundles import zip_of
from cubin_loader.store.publishing import Release, conflict
from cubin_loader.store.sources.wheels import ENTRY_POINT_GROUP
from kernel_manifest import source_layout as layout
from kernel_manifest.schema import Manifest


def write_wheel(release: Release, folder: Path) -> Path:
    manifest = release.opened.manifest
    package = _package(manifest.name)
    info = f"{package}-{manifest.version}.dist-info"
    pack = {layout.blob_file(sha256): blob for sha256, blob in sorted(release.blobs.items())}
    pack |= release.beside.files(manifest.label)
    pack[layout.manifest_file(manifest.label)] = release.opened.data
    files = {f"{package}/{name}": data for name, data in pack.items()}
    texts = {
        "METADATA": _metadata(manifest, package),
        "WHEEL": "Wheel-Version: 1.0\nGenerator: cubin-loader\nRoot-Is-Purelib: true\n"
        "Tag: py3-none-any\n",
        "entry_points.txt": f"[{ENTRY_POINT_GROUP}]\n{manifest.name} = {package}\n",
        **{f"licenses/{name}": text for name, text in manifest.license_files.items()},
    }
    files |= {f"{info}/{name}": text.encode() for name, text in texts.items()}
    record = [f"{name},sha256={_hash(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    path, wheel = folder / f"{package}-{manifest.version}-py3-none-any.whl", zip_of(files)
    try:
        write_atomically(path, wheel, replace=False)
    except FileExistsError:
        if path.read_bytes() != wheel:
            raise conflict(str(path)) from None
    return path


def _package(name: str) -> str:
    """A wheel's name has no run of separators, and none at its end. A hash keeps `a_` from `a`."""
    plain = name.replace("-", "_")
    valid = re.sub("_+", "_", plain).rstrip("_")
    return f"cubin_pack_{valid}" + f"_{layout.digest(name.encode())[:8]}" * (valid != plain)


def _metadata(manifest: Manifest, package: str) -> str:
    licence = [f"License-Expression: {manifest.license}"] * bool(manifest.license)
    licence += [f"License-File: {name}" for name in manifest.license_files]
    lines = [
        # A pack with no licence keeps the old version, so that its wheel keeps its bytes.
        f"Metadata-Version: {'2.4' if licence else '2.1'}",
        f"Name: {package.replace('_', '-')}",
        f"Version: {manifest.version}",
        f"Summary: The {manifest.name} pack for cubin-loader",
        *licence,
    ]
    return "".join(f"{line}\n" for line in lines)


def _hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
