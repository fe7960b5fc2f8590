"""The allow list's rules, as pure functions. No test here opens a socket."""

import pytest

from sandbox import PolicyError
from sandbox.network.addresses import is_public, parse_address
from sandbox.network.hosts import AllowList, Refused, parse_endpoint

PUBLIC, OWN = "93.184.216.34", "93.184.216.99"
NOT_PUBLIC = """
127.0.0.1 127.8.8.8 0.0.0.0 0.1.2.3 10.0.0.1 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200
192.0.0.192 168.63.129.16 198.18.0.1 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fec0::1 fd00:ec2::254 ff0e::1
::ffff:127.0.0.1 ::127.0.0.1 64:ff9b::7f00:1 64:ff9b::a9fe:a9fe 64:ff9b:1::1 2002:7f00:1:: 2002:a00:1::1
2001:0:1::1 93.184.216.99 ::ffff:93.184.216.99 64:ff9b::93.184.216.99 2002:5db8:d863::
""".split()  # noqa: SIM905


def route(entries, target, answers=(PUBLIC,), asked=None):
    def resolve(name):
        if asked is not None:
            asked.append(name)
        return map(parse_address, answers)

    found = AllowList.parse(entries).route(*parse_endpoint(target), resolve, {parse_address(OWN)})
    return [str(address) for address in found]


@pytest.mark.parametrize(
    ("entry", "allowed", "refused"),
    [
        ("example.com", "EXAMPLE.com.:22", "www.example.com:443"),
        ("Example.COM.:443", "example.com:443", "example.com:80"),
        ("*.example.com", "a.b.example.com:443", "example.com:443"),
        ("*.example.com", "a.example.com:443", "badexample.com:443"),
        ("example.com", "example.com:443", "example.com.evil.test:443"),
        ("example.com", "example.com:443", f"{PUBLIC}:443"),
    ],
)
def test_only_a_listed_name_is_looked_up_and_only_once(entry, allowed, refused):
    asked = []
    assert route([entry], allowed, asked=asked) == [PUBLIC]
    for entries, target in (([entry], refused), ([], allowed)):
        with pytest.raises(Refused, match="not on the sandbox's allow list"):
            route(entries, target, asked=asked)
    assert len(asked) == 1


@pytest.mark.parametrize("address", NOT_PUBLIC)
def test_a_name_cannot_lead_to_this_machine_or_its_neighbours(address):
    with pytest.raises(Refused, match="not public"):
        route(["example.com"], "example.com:80", [address])
    assert route(["example.com"], "example.com:80", [address, PUBLIC]) == [PUBLIC]


@pytest.mark.parametrize("address", [PUBLIC, "2606:2800:220:1::1", "64:ff9b::5db8:d822", "2002:5db8:d822::"])
def test_public_addresses(address):
    assert is_public(parse_address(address))


def test_a_listed_address_is_allowed_on_its_port():
    entries = ["db.example", "10.0.0.1:5432", "localhost:8000"]
    assert route(entries, "db.example:5432", ["10.0.0.1"]) == ["10.0.0.1"]
    assert route(entries, "[::ffff:127.0.0.1]:8000") == ["127.0.0.1"]
    assert route(entries, "localhost:8000") == ["127.0.0.1", "::1"]
    assert [(str(host), port) for host, port in AllowList.parse(entries).loopback] == [
        ("127.0.0.1", 8000),
        ("::1", 8000),
    ]
    for target in ("db.example:22", "10.0.0.1:22", "localhost:22", "127.0.0.2:8000"):
        with pytest.raises(Refused):
            route(entries, target, ["10.0.0.1"])


@pytest.mark.parametrize(
    "text",
    [
        "", "*", "a.*.com", "*example.com", "*.1.2.3.4", "https://example.com", "10.0.0.0/8", "a..b",
        "a\n", "a\0.example.com", "a\r\n.example.com", "me@example.com", "a:0", "a:65536", "a:",
        "[::1%.example.com]", "[1.2.3.4]", "127.1", "2130706433", "0x7f.0.0.1", "0x7f000001", "0177.0.0.1",
        "0.0.0.0", "[::]", "b\u00fccher.example", "a" * 64, "a." * 128, 80, None,
        ".a", "a b", "a:http", "::1",
    ],
    ids=ascii,
)  # fmt: skip
def test_a_doubtful_entry_is_refused(text):
    with pytest.raises(PolicyError, match=r"^network: "):
        AllowList.parse([text])


def test_a_lone_string_is_no_list():
    with pytest.raises(PolicyError, match="even of one"):
        AllowList.parse("example.com")
