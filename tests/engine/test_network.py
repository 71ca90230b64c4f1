"""Embedded Ray listens on loopback only, and tries to reach nothing else."""

import ipaddress
import os
import re
import subprocess

import pytest

from commands import MODEL_FLAGS, command, json_rows
from media import needs

ISOLATE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
# Settings that a user keeps for some other cluster must not affect the private one.
ELSEWHERE = {"RAY_ADDRESS": "127.0.0.1:1", "RAY_AUTH_MODE": "disabled"}
CALLS = "trace=bind,listen,connect,sendto,sendmsg,sendmmsg"
ADDRESS = re.compile(r'port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"')


def trace(file):
    return [*ISOLATE, "strace", "--follow-forks", "--seccomp-bpf", "-qq", "-e", CALLS, "-o", str(file)]


def addresses(file):
    """(call, address, port) for each system call of any process that names an IP address."""
    for line in file.read_text().splitlines():
        for port, text in ADDRESS.findall(line):
            address = ipaddress.ip_address(text)
            yield re.search(r"(\w+)\(", line)[1], getattr(address, "ipv4_mapped", None) or address, int(port)


@needs("unshare", "ip", "strace")
def test_in_a_namespace_with_only_loopback(project):
    if subprocess.run([*ISOLATE, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a network namespace")
    arguments = ["run", "parts.parquet", "line.avi", *MODEL_FLAGS, "--method", "note", "--metrics-port", 9108]
    out, err = command(*arguments, prefix=trace(project / "calls"), env=os.environ | ELSEWHERE)
    assert len(json_rows(out)) == 220 and "Ray" in err
    seen = list(addresses(project / "calls"))
    bound = [port for call, _, port in seen if call == "bind"]
    assert 9108 in bound and len(bound) > 5 and any(call == "connect" for call, _, _ in seen)
    assert [entry for entry in seen if not entry[1].is_loopback or entry[2] == 53] == []
