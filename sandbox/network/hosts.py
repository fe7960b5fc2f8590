"""An allow list of hosts, and the addresses that it lets a request be sent to. Nothing here does any I/O."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from sandbox import checks
from sandbox.errors import PolicyError
from sandbox.network.addresses import Address, is_public, parse_address

Resolver = Callable[[str], Iterable[Address]]
"""Gives the addresses of a name, or raises OSError."""

_LOCALHOST = (parse_address("127.0.0.1"), parse_address("::1"))
_MAX_NAME = 253


class Refused(Exception):
    """The allow list does not let a request through. The message says why."""


class Endpoint(NamedTuple):
    host: str | Address
    """A name is in lower case, with no dot at its end. In an entry, it may start with `*.`."""
    port: int | None

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in str(self.host) else str(self.host)
        return host if self.port is None else f"{host}:{self.port}"

    def covers(self, host: str | Address, port: int) -> bool:
        if self.port not in (None, port):
            return False
        if isinstance(self.host, str) and isinstance(host, str) and self.host.startswith("*."):
            return host.endswith(self.host[1:])
        return host == self.host


def parse_endpoint(text: str) -> Endpoint:
    """Reads `host` or `host:port`. Raises ValueError, with the remedy, for any form that is open to doubt."""
    if not text.isascii():
        raise ValueError("write an international name in its xn-- form")
    parts = re.fullmatch(r"(?:\[([0-9A-Fa-f.]*:[0-9A-Fa-f:.]*)\]|([\w.-]+))(?::(\d{1,5}))?", text)
    if not parts:
        raise ValueError("write a name or an address, and perhaps a port, as in example.com:443 or [::1]:80")
    port = int(parts[3]) if parts[3] else None
    if port is not None and not 0 < port < 1 << 16:
        raise ValueError("a port is from 1 to 65535")
    name = (parts[2] or "").lower().removesuffix(".")
    # A resolver reads 127.1, 0x7f.1 and 2130706433 as addresses, so they must not pass for names.
    if parts[1] or re.fullmatch(r"\d+|0x[0-9a-f]*", name.rpartition(".")[2]):
        try:
            return Endpoint(parse_address(parts[1] or name), port)
        except ValueError:
            raise ValueError("write an address in its usual form, as in 192.0.2.1 or [2001:db8::1]") from None
    if len(name) > _MAX_NAME or not all(0 < len(label) < 64 for label in name.split(".")):
        raise ValueError("a name has up to 253 characters, with 1 to 63 between its dots")
    return Endpoint(name, port)


def _entries(text: str) -> list[Endpoint]:
    if text == "*":
        raise ValueError('for every host, use network = "allow"')
    if "/" in text:
        raise ValueError("name one host, with no scheme, path or range of addresses")
    host, port = parse_endpoint(text.removeprefix("*."))
    if text.startswith("*."):
        if not isinstance(host, str):
            raise ValueError("only a name can start with *.")
        return [Endpoint(f"*.{host}", port)]
    if not isinstance(host, str) and (host.is_unspecified or host.is_multicast):
        raise ValueError("that is the address of no one host; for this machine, write 127.0.0.1")
    return [Endpoint(each, port) for each in (_LOCALHOST if host == "localhost" else [host])]


@dataclass(frozen=True)
class AllowList:
    """The hosts that a sandbox may reach. An empty list allows none."""

    entries: tuple[Endpoint, ...] = ()

    @classmethod
    def parse(cls, entries: object) -> Self:
        """Takes a list such as `["example.com", "*.example.org:443", "127.0.0.1:5432"]`.

        An entry without a port stands for every port, and `*.` for every name below its own. A malformed
        entry raises PolicyError.
        """
        found = []
        for entry in checks.items("network", entries):
            text = checks.text("network", entry)
            try:
                found += _entries(text)
            except ValueError as error:
                raise PolicyError(f"network: {text!r} is not a host; {error}") from None
        return cls(tuple(dict.fromkeys(found)))

    @property
    def loopback(self) -> list[tuple[Address, int]]:
        """The ports of the host's loopback that are listed by number, each with its address."""
        return [
            (host, port)
            for host, port in self.entries
            if port and not isinstance(host, str) and host.is_loopback
        ]

    def lists(self, host: str | Address, port: int) -> bool:
        return any(entry.covers(host, port) for entry in self.entries)

    def route(
        self, host: str | Address, port: int, resolve: Resolver, own: Collection[Address]
    ) -> list[Address]:
        """The addresses to dial for a request, in order. Raises Refused if there is none.

        `resolve` is called at most once, and only for a listed name. `own` holds the host's own addresses.
        """
        target = Endpoint(host, port)
        if not isinstance(host, str) or host == "localhost":
            addresses = [
                each for each in (_LOCALHOST if isinstance(host, str) else [host]) if self.lists(each, port)
            ]
        elif self.lists(host, port):
            found = list(dict.fromkeys(resolve(host)))
            addresses = [each for each in found if is_public(each, own) or self.lists(each, port)]
            if found and not addresses:
                raise Refused(
                    f"{target} leads to {Endpoint(found[0], port)}, which is not public, and not listed"
                )
            return addresses
        else:
            addresses = []
        if not addresses:
            raise Refused(f"{target} is not on the sandbox's allow list")
        return addresses
