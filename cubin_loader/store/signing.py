"""Ed25519 signatures, and the file of those of a manifest: `NAME-VERSION.json.sig`."""

import base64
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from cubin_loader.errors import SettingsError, TrustError
from kernel_manifest import documents
from kernel_manifest.schema import Line, Record

SIGNATURE_BYTES = 1 << 16

# Signed with the manifest, so that a signature made for another purpose never passes.
_PURPOSE = b"cubin-loader manifest 1\0"
_MAKE_KEYS = (
    "Make a pair with: openssl genpkey -algorithm ed25519 -out key.pem && "
    "openssl pkey -in key.pem -pubout -out key.pub.pem"
)


class SignatureFile(Record, frozen=True):
    schema_version: Literal[1]
    ed25519: tuple[Line, ...]  # base64; several, so that a key can be replaced


def signatures_of(message: bytes, private_keys: Sequence[Path]) -> tuple[str, ...]:
    signatures = (_load(path, "private").sign(message) for path in private_keys)
    return tuple(base64.b64encode(signature).decode() for signature in signatures)


def is_signed(
    message: bytes,
    signatures: Sequence[str],
    public_keys: Sequence[Path],
    private_keys: Sequence[Path] = (),
) -> bool:
    """Whether any of these keys made any of the signatures."""
    keys = [_load(path, "public") for path in public_keys]
    for key in keys + [_load(path, "private").public_key() for path in private_keys]:
        from cryptography.exceptions import InvalidSignature

        for text in signatures:
            with suppress(InvalidSignature, ValueError):
                key.verify(base64.b64decode(text), message)
                return True
    return False


def sign(manifest: bytes, private_keys: Sequence[Path]) -> bytes:
    return documents.encode(SignatureFile(1, signatures_of(_PURPOSE + manifest, private_keys)))


def read_signatures(file: bytes, origin: str) -> tuple[str, ...]:
    return documents.decode_json(file, SignatureFile, origin).ed25519


def merge(files: Iterable[bytes | None], origin: str = "a signature file") -> bytes | None:
    """One file with every signature in these. It is one of them, if one has them all."""
    held = {file: read_signatures(file, origin) for file in files if file}
    every = tuple(dict.fromkeys(chain.from_iterable(held.values())))
    whole = next((file for file, own in held.items() if set(own) == set(every)), None)
    return whole or (documents.encode(SignatureFile(1, every)) if every else None)


def verify(manifest: bytes, signature: bytes, public_keys: Sequence[Path], origin: str) -> None:
    signatures = read_signatures(signature, f"the signature of {origin}")
    if is_signed(_PURPOSE + manifest, signatures, public_keys):
        return
    raise TrustError(
        f"{origin} is refused: none of the trusted keys ({', '.join(map(str, public_keys))}) "
        "signed it. It was changed after signing, or CUBIN_LOADER_KEYS lacks its publisher's key"
    )


def _load(path: Path, kind: Literal["private", "public"]) -> Any:
    try:
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric import ed25519
    except ImportError:
        raise SettingsError("signatures need cubin-loader's `signing` extra; install it") from None
    pem = documents.read_file(path, f"{kind} key")
    try:
        key = (
            serialization.load_pem_public_key(pem)
            if kind == "public"
            else serialization.load_pem_private_key(pem, None)
        )
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ed25519.Ed25519PublicKey | ed25519.Ed25519PrivateKey):
        raise SettingsError(f"{path} is not an unencrypted Ed25519 {kind} key in PEM. {_MAKE_KEYS}")
    return key
