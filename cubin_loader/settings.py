"""The settings. Each is an argument of `open_pack` and a variable, and the argument wins."""

import logging
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal, TypedDict, Unpack, cast, get_args

from platformdirs import user_cache_path

from cubin_loader.errors import SettingsError
from kernel_manifest.errors import printable

PathLike = str | os.PathLike[str]
Trust = Literal["verified", "signed", "any"]

DEFAULT_TIMEOUT = 60.0
# The cache of a user with no home, in which nothing can be made. A folder in /tmp would not do:
# another user could put a pack there first.
NO_CACHE = Path(os.devnull, "no-home")
_LONGEST_TIMEOUT = 86400.0
SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)

log = logging.getLogger("cubin_loader")


@cache
def warn_once(message: str) -> None:
    log.warning("%s", printable(message))


class Options(TypedDict, total=False):
    """`sources` stands for CUBIN_LOADER_SOURCES, and so on. None means "not given"."""

    sources: PathLike | Iterable[PathLike] | None
    cache: PathLike | None
    offline: bool | None
    timeout: float | None
    quirks: PathLike | None
    log: str | None
    tokens: Mapping[str, str] | None
    trust: Trust | None
    keys: PathLike | Iterable[PathLike] | None
    lock: PathLike | None
    tuning: PathLike | None


@dataclass(frozen=True)
class Settings:
    sources: tuple[str, ...]
    cache: Path
    offline: bool
    timeout: float
    quirks: Path | None
    tokens: Mapping[str, str] = field(repr=False)
    trust: Trust
    keys: tuple[Path, ...]
    lock: Path | None
    tuning: Path


def resolve(**options: Unpack[Options]) -> Settings:
    if unknown := options.keys() - Options.__annotations__.keys():
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"unknown setting {min(unknown)!r}; the settings are {known}")

    def given(name: str) -> object:
        value = options.get(name)
        return os.environ.get(_variable(name), "").strip() or None if value is None else value

    if level := given("log"):
        _start_logging(str(level))
    folder = _path(given("cache")) or _default_cache()
    return Settings(
        sources=_list(given("sources")),
        cache=folder,
        offline=_switch("offline", given("offline")),
        timeout=_seconds(given("timeout")),
        quirks=_path(given("quirks")),
        tokens=_tokens(given("tokens")),
        trust=_trust(given("trust")),
        keys=tuple(filter(None, map(_path, _list(given("keys"))))),
        lock=_path(given("lock")),
        tuning=_path(given("tuning")) or folder / "tuning",
    )


def absolute(path: PathLike) -> Path:
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError:
        raise SettingsError(f"{path} names no known home; set HOME, or write it in full") from None


def _default_cache() -> Path:
    with suppress(RuntimeError):  # older versions of platformdirs leave the ~ in place
        if (folder := user_cache_path("cubin-loader")).is_absolute():
            return folder
    return NO_CACHE


def _variable(name: str) -> str:
    return f"CUBIN_LOADER_{name.upper()}"


def _bad(name: str, value: object, wanted: str) -> SettingsError:
    return SettingsError(f"{_variable(name)} (or {name}=) is {value!r}; set it to {wanted}")


def _list(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        return tuple(filter(None, map(str.strip, value.split(","))))
    items = [value] if isinstance(value, os.PathLike) else value or ()
    return tuple(os.fspath(item) for item in cast(Iterable[PathLike], items))


def _path(value: object) -> Path | None:
    return absolute(cast(PathLike, value)) if value else None


def _switch(name: str, value: object) -> bool:
    if (switch := SWITCH.get(str(value or False).lower())) is None:
        raise _bad(name, value, "1 or 0")
    return switch


def _seconds(value: object) -> float:
    try:
        seconds = DEFAULT_TIMEOUT if value is None else float(str(value))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _LONGEST_TIMEOUT:
        raise _bad("timeout", value, f"a number of seconds above 0, up to {_LONGEST_TIMEOUT:.0f}")
    return seconds


def _trust(value: object) -> Trust:
    if (word := str(value or "verified").lower()) not in get_args(Trust):
        raise _bad("trust", value, " or ".join(get_args(Trust)))
    return cast(Trust, word)


def _tokens(value: object) -> Mapping[str, str]:
    pairs = (
        list(value.items())
        if isinstance(value, Mapping)
        else [item.partition("=")[::2] for item in _list(value)]
    )
    tokens = {host.strip(): token.strip() for host, token in pairs}
    if not all(h and t.strip("=") and t.isascii() and t.isprintable() for h, t in tokens.items()):
        raise SettingsError(  # without the value, which is a secret
            f"{_variable('tokens')} (or tokens=) needs HOST=TOKEN pairs, such as "
            "mirror.example.com=abc123, so that each token goes to its own host alone"
        )
    return tokens


def _start_logging(level: str) -> None:
    if level.upper() not in logging.getLevelNamesMapping():
        raise _bad("log", level, "debug, info, warning or error")
    log.setLevel(level.upper())
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("cubin-loader: %(message)s"))
        log.addHandler(handler)
