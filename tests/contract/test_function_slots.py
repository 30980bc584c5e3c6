"""Calls that follow each other in a slot: none sees or feels what an earlier one did there."""

import json

import pytest

PRELUDE = """
import array, ctypes, fcntl, glob, json, os, struct, subprocess, time
from socket import *
libc = ctypes.CDLL(None)
def read(*patterns):
    return "".join(open(path).read() for pattern in patterns for path in glob.glob(pattern))
def queue(n): return libc.mq_open(b"/%d" % n, os.O_CREAT | os.O_RDWR, 0o600, None)
def locked(): return libc.shmctl(id := libc.shmget(0, 1 << 20, 0o600), 11, None) == 0, id
def cgroup(*names): return read(*(f"/sys/fs/cgroup/{name}" for name in names))
"""
# It takes all of two quotas, and gives them back.
LOOK = """
queues = next(n for n in range(300) if queue(n) < 0)
for n in range(queues): libc.mq_unlink(b"/%d" % n)
segments = [locked() for _ in range(64)]
for _, id in segments: libc.shmctl(id, 0, None)
events = cgroup("memory/memory.oom_control", "memory.events").splitlines()
print(json.dumps({
    "slot": socket().getsockopt(SOL_SOCKET, 71, 8).hex(),  # SO_NETNS_COOKIE, never used twice
    "next pid": subprocess.Popen(["true"]).pid,
    "files": sorted(glob.glob("/etc/*") + glob.glob("/tmp/*") + glob.glob("/dev/[!f]*/*")),
    "hosts": [read("/etc/hosts"), os.stat("/etc/hosts").st_mode, os.listxattr("/etc/hosts")],
    "read before": os.stat("/proc/meminfo").st_atime > os.stat("/proc/meminfo").st_mtime,
    "semaphore": libc.semget(0, 1, 0o600),
    "queues": queues,
    "locked": sum(is_locked for is_locked, _ in segments),
    "sockets": read("/proc/net/tcp*", "/proc/net/udp*", "/proc/net/unix"),
    "packets": read("/proc/net/dev", "/proc/net/snmp*", "/proc/net/netstat"),
    "routes": read("/proc/net/ipv6_route", "/proc/net/rt6_stats", "/proc/net/fib_triestat"),
    "flow labels": read("/proc/net/ip6_flowlabel"),
    "killed": [line for line in events if line.startswith("oom_kill ")],
    "large peak": int(cgroup("memory/memory.max_usage_in_bytes", "memory.peak")) > 40 << 20,
    "much cpu": int(cgroup("cpuacct/cpuacct.usage") or cgroup("cpu.stat").split()[1] + "000") > 3e8,
}), flush=True)
"""
# What a slot replaces for each call.
REPLACED = {
    "files": """
open("/tmp/left", "w"), open("/dev/shm/left", "w"), os.openpty(), os.remove("/etc/issue")
open("/etc/hosts", "a").write("left"), os.chmod("/etc/hosts", 0), read("/proc/meminfo")
subprocess.Popen(["sleep", "900"], start_new_session=True)
libc.semget(0, 1, 0o600)
""",
    "memory": 'subprocess.run(["python3", "-c", "b\'x\' * (1 << 30)"])',
    "cpu": "while time.process_time() < 0.3: pass",
}
# What ends a slot. Each is tried alone, as one would hide the others.
TRACES = {
    "time_wait": """
server = create_server(("127.0.0.1", 7000))
client = create_connection(("127.0.0.1", 7000))
server.accept()[0].close(), client.close()
""",
    "datagram": 'socket(AF_INET, SOCK_DGRAM).sendto(b"", ("127.0.0.1", 9))',
    "no_route": 'socket().connect_ex(("192.0.2.1", 9))',
    "no_ipv6_route": 'socket(AF_INET6).connect_ex(("2001:db8::1", 9))',
    "cached_route": 'socket(AF_INET6, SOCK_DGRAM).connect(("::1", 9))',
    "listener_in_a_cycle": """
server, (one, other) = create_server(("127.0.0.1", 7000)), socketpair()
send_fds(one, [b"x"], [server.fileno(), one.fileno(), other.fileno()])
""",
    "flow_label": """
request = struct.pack("16sIBBHHH4x", inet_pton(AF_INET6, "::1"), htonl(7), 0, 255, 1, 0, 6)
socket(AF_INET6, SOCK_DGRAM).setsockopt(IPPROTO_IPV6, 32, request)  # IPV6_FLOWLABEL_MGR
""",
    "queues": "queue(1000), queue(1001)",
    "locked_memory": "locked()",
}


def call(client, script):
    """What the script's look found, and which slot it ran in."""
    result = client.call("python", ["python3", "-c", PRELUDE + script], memory_mb=64)
    assert result.exit_code == 0, result.text
    found = json.loads(result.stdout)
    return found, found.pop("slot")


@pytest.mark.parametrize("kind", [*REPLACED, *TRACES])
def test_a_call_finds_its_slot_as_the_first_one_did(client, kind):
    litter = (REPLACED | TRACES)[kind]
    clean, _ = call(client, LOOK)
    littered, slot = call(client, f"{litter}\n{LOOK}")
    assert littered != clean
    slots = []
    while slot not in slots and len(slots) < (50 if kind in REPLACED else 4):
        found, latest = call(client, LOOK)
        assert found == clean
        slots.append(latest)
    if kind != "listener_in_a_cycle":  # the kernel may collect that before the node looks
        assert (slot in slots) == (kind in REPLACED)


@pytest.mark.parametrize("kind", ["AF_INET, SOCK_DGRAM, 1", "AF_INET6, SOCK_DGRAM, 58"])
def test_no_call_takes_a_ping_id_from_the_counter_of_an_earlier_one(client, kind):
    script = f"""from socket import *
(ping := socket({kind})).bind(("", 0))
print(ping.getsockopt(SOL_SOCKET, 71, 8).hex(), ping.getsockname()[1])"""
    results = [client.call("python", ["python3", "-Sc", script], user="7") for _ in range(6)]
    slots, ids = zip(*(each.text.split() for each in results), strict=True)
    assert len(set(slots)) == 6
    assert "0" not in ids


def test_a_call_does_not_see_the_cgroups_of_an_earlier_ones_commands(client):
    count = "find /sys/fs/cgroup/ -type d | wc -l"
    clean = client.call("busybox", count).text
    for _ in range(4):
        client.call("busybox", "sleep 900 &", cpu_timeout=5, outputs=["a"])
        assert client.call("busybox", count).text == clean


def test_a_call_leaves_no_mode_or_owner_in_proc_net(client):
    look = "stat -c '%n %a %u %g' /proc/net/* /proc/net/*/*"
    change = "chmod 600 /proc/net/tcp /proc/net/dev_snmp6/lo; chown 7:7 /proc/net/udp"
    clean = client.call("busybox", look).text
    assert "/proc/net/tcp 444" in clean
    for _ in range(6):
        client.call("busybox", change)
        assert client.call("busybox", look).text == clean


@pytest.mark.parametrize(
    "join",
    [
        "socket(AF_INET, SOCK_DGRAM).setsockopt(IPPROTO_IP, IP_ADD_MEMBERSHIP, "
        "inet_aton('239.1.2.3') + inet_aton('127.0.0.1'))",
        "socket(AF_INET6, SOCK_DGRAM).setsockopt(IPPROTO_IPV6, IPV6_JOIN_GROUP, "
        "inet_pton(AF_INET6, 'ff02::77') + struct.pack('i', 1))",
    ],
    ids=["igmp", "mld"],
)
def test_no_report_of_an_earlier_calls_multicast_group_arrives(client, join):
    clean = client.call("python", "cat /proc/net/dev").text
    script = f"import os, struct; from socket import *; {join}; os._exit(0)"
    for _ in range(2):
        assert client.call("python", ["python3", "-c", script]).exit_code == 0
        # The kernel may repeat a report within a second. Several calls, to find the same slot.
        later = client.call_many("python", "sleep 1; cat /proc/net/dev", stdins=[""] * 4)
        assert {each.text for each in later} == {clean}
