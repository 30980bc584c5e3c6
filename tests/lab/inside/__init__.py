"""Tests that need a working KVM. Their files are named so that only the lab collects them."""

import subprocess

# A process whose count is in its memory alone, and how to have it say its pid and its next number.
COUNTER = """mkfifo /dev/shm/ask /dev/shm/answer
while read -r _ </dev/shm/ask; do echo $$ $((n += 1)) >/dev/shm/answer; done >/dev/null 2>&1 &"""
ASK = "echo >/dev/shm/ask; cat /dev/shm/answer"


def firecrackers():
    return subprocess.run(["pidof", "firecracker"], capture_output=True).stdout.split()
