"""How a sandbox finds the proxy: the ports on its own loopback, and the variables that name one."""

import itertools
import socket
from functools import lru_cache

from sandbox.network.addresses import parse_address
from sandbox.network.hosts import AllowList
from sandbox.network.proxy import Proxy

_USUAL_PORT = 3128
_allow_list = lru_cache(64)(AllowList.parse)


def listeners(hosts: tuple[str, ...]) -> list[tuple[str, int]]:
    """The proxy's address, and then each listed port of the host's loopback."""
    relayed = [(str(address), port) for address, port in _allow_list(hosts).loopback]
    taken = {port for _, port in relayed}
    return [("127.0.0.1", next(port for port in itertools.count(_USUAL_PORT) if port not in taken)), *relayed]


def variables(hosts: tuple[str, ...]) -> dict[str, str]:
    proxy = "http://{}:{}".format(*listeners(hosts)[0])
    found = {"http_proxy": proxy, "https_proxy": proxy}
    # Loopback is the sandbox's own, unless every port of the host's is listed: only the proxy reaches those.
    if not _allow_list(hosts).lists(parse_address("127.0.0.1"), 0):
        found["no_proxy"] = "localhost,127.0.0.1,::1"
    return {**found, **{name.upper(): value for name, value in found.items()}, "NODE_USE_ENV_PROXY": "1"}


def serve(hosts: tuple[str, ...], descriptors: list[int]) -> Proxy:
    """Starts a proxy on the sockets that a sandbox's init made for `listeners`. It owns them from now on."""
    first, *others = (socket.socket(fileno=fd) for fd in descriptors)
    proxy = Proxy(_allow_list(hosts))
    proxy.serve(first)
    for listener in others:
        address, port, *_ = listener.getsockname()
        proxy.relay(listener, parse_address(address), port)
    return proxy
