"""Which addresses are out on the internet, and which lead to this machine or its neighbours."""

from collections.abc import Collection
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

Address = IPv4Address | IPv6Address

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Some versions of `ipaddress` call the first two global. The last is Azure's metadata service.
_SPECIAL = (ip_network("192.0.0.0/24"), ip_network("192.88.99.0/24"), ip_network("168.63.129.16/32"))


def parse_address(text: str) -> Address:
    """An IPv4 address that is written as IPv6 comes back as IPv4. Raises ValueError for anything else."""
    if "%" in text:
        raise ValueError(f"{text!r} has a zone")
    address = ip_address(text)
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def is_public(address: Address, own: Collection[Address] = ()) -> bool:
    """Whether `address` is on the internet, and none of the host's `own`."""
    if address in own:
        return False
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast and not any(address in net for net in _SPECIAL)
    # A gateway turns these into the IPv4 address that they carry.
    carried = IPv4Address(address.packed[12:]) if address in _NAT64 else address.sixtofour
    if carried := carried or address.ipv4_mapped:
        return is_public(carried, own)
    return address in _GLOBAL_UNICAST and address.is_global and not address.teredo
