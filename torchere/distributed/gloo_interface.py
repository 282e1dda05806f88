"""Choosing the network interface on which gloo listens.

Left alone, gloo takes the address of the host's own name. On many hosts that is loopback, or a network that the other
hosts cannot reach. The interface that leads to rank 0 is known to work, since the store is reached through it.
"""

import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path

import torch.distributed as dist

VARIABLE = "GLOO_SOCKET_IFNAME"
_SIOCGIFADDR = 0x8915  # Linux's request for the first IPv4 address of an interface, which is the one gloo takes.


def choose(store: dist.Store, main_address: str, world_size: int, timeout: timedelta) -> str | None:
    """This rank's interface, or None if it cannot be looked up. ``store`` must hold no keys of an earlier job.

    All ranks call this, also those on which the user has chosen, since others may wait for their address.
    """
    mine = _address_towards(main_address)
    is_loopback = mine is not None and ip_address(mine).is_loopback
    if mine and not is_loopback:
        store.set("torchere/remote_address", mine)
    if store.add("torchere/addresses_checked", 1) == world_size:
        store.compare_set("torchere/remote_address", "", "127.0.0.1")  # Unless it is set, all ranks share one host.
    if is_loopback:  # This is rank 0's host. Only a rank on another host knows which network connects the two.
        store.wait(["torchere/remote_address"], timeout)
        mine = _address_towards(store.get("torchere/remote_address").decode())
    return _interface_with(mine) if mine else None


@contextmanager
def using(interface: str | None) -> Iterator[str]:
    """Gloo groups made within use ``interface``, unless the user has chosen. Yields the choice in words."""
    previous = os.environ.get(VARIABLE)
    if previous:
        yield f"{VARIABLE} is set to {previous!r}"
    elif interface is None:
        yield f"{VARIABLE} is not set, so gloo chose the address of this host's name, {socket.gethostname()!r}"
    else:
        os.environ[VARIABLE] = interface
        try:
            yield f"{VARIABLE} is not set, so torchere chose {interface!r}, the interface towards rank 0"
        finally:
            if previous is None:
                del os.environ[VARIABLE]
            else:
                os.environ[VARIABLE] = previous


def _address_towards(host: str) -> str | None:
    """The address from which this host sends to ``host``. Connecting a UDP socket finds it, and sends nothing."""
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))  # Any port will do.
            return str(probe.getsockname()[0])
    return None


def _interface_with(address: str) -> str | None:
    if sys.platform != "linux":
        return None
    import fcntl  # Windows lacks it.

    packed = ip_address(address).packed
    with suppress(OSError), socket.socket() as probe:
        if ":" in address:
            rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
            # Given "lo", gloo takes 127.0.0.1, whichever other addresses that interface has.
            return next((row[-1] for row in rows if row[0] == packed.hex() and row[-1] != "lo"), None)
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no IPv4 address.
                if fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))[20:24] == packed:
                    return name
    return None
