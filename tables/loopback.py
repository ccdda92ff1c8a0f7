"""Keeps a Reverb server, which always listens on every interface, off the network."""

import contextlib
import ctypes
import socket
import struct
from collections.abc import Iterator

import psutil

from replayline.tables.errors import ReplayError

_SO_ATTACH_REUSEPORT_CBPF = 51
_RETURN_ZERO = struct.pack("HBBI", 0x06, 0, 0, 0)  # A BPF program that picks the first socket.


def _bound_socket(port: int, *, shared: bool) -> socket.socket:
    """A socket on the address that Reverb would take."""
    dual_stack = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual_stack else socket.AF_INET
    return socket.create_server(
        ("", port), family=family, dualstack_ipv6=dual_stack, reuse_port=shared
    )


def free_port(port: int = 0) -> int:
    """Returns `port` if it is free, or any free port for 0. Reverb itself would share one."""
    try:
        with _bound_socket(port, shared=False) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise ReplayError(f"cannot listen on port {port}: {error}") from None


@contextlib.contextmanager
def loopback_only(port: int) -> Iterator[None]:
    """Restricts the server that the body starts on `port` to the loopback device.

    Its socket can be restricted only once it listens. Until then a decoy on the same port takes
    every connection and answers none, so the server is never reachable from outside.
    """
    with _bound_socket(port, shared=True) as decoy:
        program = ctypes.create_string_buffer(_RETURN_ZERO)
        decoy.setsockopt(
            socket.SOL_SOCKET,
            _SO_ATTACH_REUSEPORT_CBPF,
            struct.pack("HP", 1, ctypes.addressof(program)),
        )
        yield
        listeners = [
            connection
            for connection in psutil.Process().net_connections("tcp")
            if connection.status == psutil.CONN_LISTEN
            and connection.laddr.port == port
            and connection.fd != decoy.fileno()
        ]
        if not listeners:
            raise ReplayError(f"found no socket on port {port} to restrict to loopback")
        for found in listeners:
            with socket.fromfd(found.fd, found.family, socket.SOCK_STREAM) as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
