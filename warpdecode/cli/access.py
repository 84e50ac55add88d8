"""Checks the flags that say who may use the server, before anything is downloaded or loaded."""

import ipaddress
import json
import os
import re
import socket
from collections.abc import Sequence

from warpdecode.protocol import StartupError

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[1-9][0-9]{0,4})?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def choose_keys(flags: Sequence[str], no_api_key: bool, host: str) -> tuple[str, ...]:
    """Return the values of `--api-key`, or else that of WARPDECODE_API_KEY, or else none."""
    variable = os.getenv("WARPDECODE_API_KEY")
    if not flags and variable == "":
        raise StartupError("WARPDECODE_API_KEY is empty. To serve without a key, unset it.")
    keys = tuple(flags or ([variable] if variable else []))
    if not all(key and key == key.strip() and key.isascii() and key.isprintable() for key in keys):
        raise StartupError(
            "An API key (--api-key or WARPDECODE_API_KEY) must be printable ASCII, not empty "
            "and without spaces around it. To serve without a key, leave both unset."
        )
    if keys and no_api_key:
        source = "--api-key" if flags else "WARPDECODE_API_KEY"
        raise StartupError(f"--no-api-key contradicts {source}. Leave one of them out.")
    if not keys and not no_api_key and not _is_loopback(host):
        raise StartupError(
            f"Refusing to listen on {host or 'every address'} without an API key. "
            "Run `export WARPDECODE_API_KEY=$(openssl rand -hex 24)`, and with Docker also add "
            "`-e WARPDECODE_API_KEY` to `docker run`, before the image's name. To let in anyone "
            "who can reach the port, add --no-api-key after the model's name."
        )
    return keys


def address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _is_loopback(host: str) -> bool:
    if not host:  # To a socket, this means every address.
        return False
    try:
        found = socket.getaddrinfo(host, None, address_family(host))
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Cannot listen on {host}: {error}.") from None
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def parse_origins(values: Sequence[str]) -> tuple[str, ...]:
    """Spell `--allowed-origins` as browsers do. Each value is an origin, `*` or a JSON list."""
    return tuple(_origin(text) for value in values for text in _listed(value))


def _listed(value: str) -> list[str]:
    if not value.lstrip().startswith("["):
        return [value]
    try:
        return [str(item) for item in json.loads(value)]
    except ValueError as error:
        raise StartupError(
            f"--allowed-origins is not a valid JSON list: {error}. "
            """Quote it for the shell, as in '["https://chat.example"]'."""
        ) from None


def _origin(text: str) -> str:
    origin = text.strip().lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise StartupError(
            f"--allowed-origins: {text!r} is not an origin. Give * alone, or a scheme and an ASCII "
            "host with no path or wildcard, as in https://chat.example:8443. "
            "Repeat the flag for several."
        )
    return origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], ""))
