"""The `cubin-loader` command."""

import errno
import io
import sys
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Annotated

import typer

from cubin_loader.cli import (
    authoring,
    checkpoints,
    demo,
    doctor,
    fetching,
    inspection,
    releasing,
    survey,
    tuning,
)
from kernel_manifest.errors import CubinLoaderError, printable


def _group(help_text: str) -> typer.Typer:
    return typer.Typer(
        help=help_text,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def _show_version(asked: bool) -> None:
    if asked:
        print(f"cubin-loader {version('cubin-loader')}")
        raise typer.Exit


app = _group("Build, fetch, check and run precompiled CUDA kernels.")


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None: ...


app.command()(demo.demo)
app.command("list")(inspection.list_packs)
app.command()(inspection.explain)
app.command()(doctor.doctor)
app.command()(fetching.fetch)
app.command()(fetching.lock)
app.command()(fetching.verify)
for _each in (authoring.build, authoring.validate, authoring.qualify):
    app.command()(_each)
app.command()(releasing.publish)
app.command()(releasing.revoke)
app.command()(authoring.schema)
app.command()(tuning.tune)
app.command()(survey.survey)
app.command()(checkpoints.inspect)

_bundle = _group("Carry a pack across an air gap.")
_bundle.command("export")(fetching.export_bundle)
_bundle.command("import")(fetching.import_bundle)
app.add_typer(_bundle, name="bundle")

_cache = _group("Show the cache's usage, or prune it.")
_cache.callback(invoke_without_command=True, no_args_is_help=False)(fetching.cache_usage)
_cache.command()(fetching.prune)
app.add_typer(_cache, name="cache", no_args_is_help=False)


@cache
def _command() -> Callable[..., object]:
    """Building it takes longer than most commands, for a program that runs several."""
    return typer.main.get_command(app)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a manifest's text may not suit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _command()(arguments, prog_name="cubin-loader")
    except CubinLoaderError as error:
        _fail(str(error))
    except OSError as error:
        file = error.filename2 or error.filename
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = (
            "Free some space, or write elsewhere" if is_full else "Check the path and its rights"
        )
        _fail(f"{f'{file}: ' if file else ''}{error.strerror or error}. {remedy}")


def _fail(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(1)
