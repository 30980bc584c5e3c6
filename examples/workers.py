"""A trainer whose rollouts run on the platform. Kill it at any moment, and run it again.

usage: python examples/workers.py JOB FOLDER
"""

import sys
from pathlib import Path

import dsec

AGENT = """
import sys, dsec

with dsec.Client() as client, client.create("busybox") as sandbox:
    sandbox.write("/n", sys.stdin.read())
    for _ in range(3):  # a real loop would ask its model for each command
        print(sandbox.run("echo $(($(cat /n) * 2)) >/m; mv /m /n; cat /n").text, end="")
"""

job, folder = sys.argv[1], Path(sys.argv[2])
folder.mkdir(exist_ok=True)
with dsec.Client() as client:
    rollouts = client.rollouts(job)
    for seed in range(1, 4):
        rollouts.submit(f"seed-{seed}", ["python3", "-c", AGENT], input=str(seed))
        print("submitted", seed, flush=True)
    for rollout in rollouts.results():
        # Keep it under its id first, so that dying between these two lines doubles nothing.
        (folder / rollout.id).write_text(rollout.result.text if rollout.result else rollout.outcome)
        rollouts.acknowledge(rollout.id)
        print("collected", rollout.id, flush=True)
    rollouts.close()
