"""`publish` and `revoke`: the commands that write to a source."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from cubin_loader.cli import common
from cubin_loader.cli.common import AllowUnsignedOption, JsonOption
from cubin_loader.errors import SettingsError
from cubin_loader.settings import Settings, resolve
from cubin_loader.store import publishing
from cubin_loader.store.manifests import Opened, open_manifest
from cubin_loader.store.sources import open_source
from cubin_loader.store.wheel_file import write_wheel
from kernel_manifest.reading import read_quirks
from kernel_manifest.source_layout import digest, revocations_file

_PLACES = "A folder, or an address with s3://, hf:// or oci://."
SignOption = Annotated[
    list[Path] | None, typer.Option(metavar="KEY.pem", help="Sign with this Ed25519 private key.")
]


def open_as_author(manifest: str) -> tuple[Opened, Settings]:
    """Nothing is launched, so the rules on what may run do not apply."""
    settings = replace(resolve(), trust="any", lock=None)
    return open_manifest(manifest, settings, refresh=True), settings


def publish(
    manifest: Annotated[str, typer.Argument(help="A manifest, with its blobs beside it.")],
    to: Annotated[str | None, typer.Option(help=_PLACES)] = None,
    wheel: Annotated[Path | None, typer.Option(help="A folder for a data-only wheel.")] = None,
    sign: SignOption = None,
    allow_unsigned: AllowUnsignedOption = False,
    as_json: JsonOption = False,
) -> None:
    """Validate a pack, and add it to a source or write it as a wheel."""
    if not to and not wheel:
        raise SettingsError("say where to publish: --to FOLDER_OR_ADDRESS, --wheel FOLDER, or both")
    opened, settings = open_as_author(manifest)
    release = publishing.prepare(opened, sign or (), settings, allow_unsigned=allow_unsigned)
    found = {"sha256": digest(opened.data)}
    if to:
        with common.progress("Publishing") as advance:
            address = publishing.publish(release, open_source(to, settings), settings, advance)
        found["manifest"] = f"{address}#sha256={found['sha256']}"
    if wheel:
        found["wheel"] = str(write_wheel(release, wheel))
    common.report(as_json, found, *(value for key, value in found.items() if key != "sha256"))


def revoke(
    manifest: Annotated[str, typer.Argument(help="The manifest, where it is published.")],
    sign: SignOption = None,
    quirks: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A quirk file with the rules to add.")
    ] = None,
    lift: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Take back the rule with this id.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Add signed quirk rules to a published pack. Its users get them with their next `fetch`."""
    if not sign or not (quirks or lift):
        raise SettingsError("give --sign KEY.pem, with --quirks FILE, --lift ID or both")
    rules = read_quirks(quirks) if quirks else ()
    opened, settings = open_as_author(manifest)
    in_force = publishing.revoke(opened, rules, lift or (), sign, settings)
    address = opened.home.address(revocations_file(opened.manifest.label))
    common.report(
        as_json,
        {"file": address, "quirks": in_force},
        f"{address}: {len(in_force)} rules",
        *(f"  {rule.id}: {rule.reason}" for rule in in_force),
    )
