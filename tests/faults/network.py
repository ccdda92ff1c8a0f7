"""A second host at the end of a cable, for a process that runs in NAMESPACES of its own."""

import subprocess

#: Options for `unshare`. The network, mounts and processes then end with the process.
NAMESPACES = ("--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
THIS_ADDRESS, OTHER_ADDRESS = "192.0.2.1", "192.0.2.2"
#: A command prefix.
OTHER_HOST = ("ip", "netns", "exec", "other")


def set_cable(state):
    """`state` is up or down."""
    subprocess.run(["ip", "-n", "other", "link", "set", "far", state], check=True)


def connect_other_host():
    for command in (
        "mount -t tmpfs tmpfs /run",  # Where `ip netns` keeps its names.
        "ip netns add other",
        "ip link add near type veth peer name far netns other",
        f"ip address add {THIS_ADDRESS}/24 dev near",
        f"ip -n other address add {OTHER_ADDRESS}/24 dev far",
        "ip link set near up",
        "ip link set lo up",
        "ip -n other link set lo up",
    ):
        subprocess.run(command.split(), check=True)
    set_cable("up")
