"""The names and the compression of the files in a source folder."""

import hashlib
import lzma
import re

from kernel_manifest.errors import CubinError, OversizeError
from kernel_manifest.schema import PACK_NAME, PACK_VERSION, KernelEntry

MANIFEST_FILE = re.compile(rf"(?P<name>{PACK_NAME})-(?P<version>{PACK_VERSION})\.json")
_PACK_FILE = re.compile(rf"({PACK_NAME}-{PACK_VERSION})(?:\.qualified|\.quirks)?\.json(?:\.sig)?")
WEB_PAGE = "the server sent a web page in its place; a proxy or a login may be in the way"

# Instructions are 16 bytes long, so the position within 16 bytes predicts a byte best.
_FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 9, "dict_size": 1 << 22, "lc": 0, "lp": 4, "pb": 4}]
_DECODER_MEMORY = 1 << 27  # enough for `xz -9`


def manifest_file(label: str) -> str:
    return f"{label}.json"


def qualified_file(label: str) -> str:
    return f"{label}.qualified.json"


def revocations_file(label: str) -> str:
    return f"{label}.quirks.json"


def label_of(file: str) -> str | None:
    """The NAME-VERSION of a manifest, or of a file that lies beside one."""
    return found[1] if (found := _PACK_FILE.fullmatch(file)) else None


def signature_file(manifest: str) -> str:
    return f"{manifest}.sig"


def blob_file(sha256: str) -> str:
    return f"blobs/{sha256}.cubin.xz"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def compress(cubin: bytes) -> bytes:
    return lzma.compress(cubin, filters=_FILTERS)


def largest_blob(kernel: KernelEntry) -> int:
    """A bound on the compressed size, even of a cubin that does not compress."""
    return kernel.size + kernel.size // 64 + 4096


def decompress(blob: bytes, size: int) -> bytes:
    """Stops as soon as the output passes `size`."""
    if blob.lstrip().startswith(b"<"):
        raise CubinError(WEB_PAGE)
    decoder = lzma.LZMADecompressor(lzma.FORMAT_XZ, _DECODER_MEMORY)
    try:
        cubin = decoder.decompress(blob, size + 1)
    except lzma.LZMAError as error:
        raise CubinError(f"the blob is damaged or is not xz data ({error})") from None
    if len(cubin) > size:
        raise OversizeError(f"the blob expands past its declared size of {size} bytes")
    if not decoder.eof:
        raise CubinError("the blob is cut short")
    return cubin


def unpack(blob: bytes, kernel: KernelEntry) -> bytes:
    """The cubin in a blob, if it is the one that the manifest names."""
    cubin = decompress(blob, kernel.size)
    if (actual := digest(cubin)) != kernel.sha256:
        raise CubinError(f"wrong hash: got {actual}, and the manifest says {kernel.sha256}")
    return cubin
