"""An RL-style loop that survives `kill -9`. It needs a cluster: `dsec up --detach`.

    python examples/trainer.py run-7

Each rollout must find a number that its sandbox hides. A scripted policy, bisection, stands in for
the model. Kill this at any moment: the job's lease lapses and its sandboxes pause. Start it again
with the same job: it has saved nothing, but every sandbox and step has an id that it can work out
again, so what was done returns its recorded result and only the rest is run.
"""

import argparse
import asyncio
import json
import random
import sys

import dsec

ROLLOUTS = 4
HIGHEST = 255
# The environment has state: a guess that ran twice would show in every later turn's number.
GAME = """
echo "$1" >> /tmp/guesses
sleep 0.2
if [ "$1" -lt {hidden} ]; then hint=higher; elif [ "$1" -gt {hidden} ]; then hint=lower
else hint=right; fi
echo "turn $(wc -l < /tmp/guesses): $hint"
"""

Trajectory = list[tuple[int, str]]


def policy(trajectory: Trajectory) -> int:
    low = max((guess + 1 for guess, seen in trajectory if "higher" in seen), default=0)
    high = min((guess - 1 for guess, seen in trajectory if "lower" in seen), default=HIGHEST)
    return (low + high) // 2


async def rollout(client: dsec.AsyncClient, job: str, task: int) -> Trajectory:
    sandbox = await client.create("busybox", job=job, id=f"{job}-{task}", memory_mb=64)
    hidden = random.Random(task).randint(0, HIGHEST)
    await sandbox.write("/tmp/game", GAME.format(hidden=hidden), id="setup")
    trajectory: Trajectory = []
    for turn in range(HIGHEST.bit_length() + 1):
        guess = policy(trajectory)
        result = await sandbox.run(["sh", "/tmp/game", str(guess)], id=f"turn-{turn}")
        trajectory.append((guess, seen := result.text.strip()))
        print(f"{sandbox.id}: {guess} -> {seen}", file=sys.stderr)
        if "right" in seen:
            break
    return trajectory


async def train(name: str, lease_seconds: float) -> None:
    async with dsec.AsyncClient() as client:
        job = client.job(name)
        async with job.lease(lease_seconds):
            batch = await asyncio.gather(*(rollout(client, name, n) for n in range(ROLLOUTS)))
            for task, trajectory in enumerate(batch):  # a real trainer would update its model here
                reward = 1 / len(trajectory)
                print(json.dumps({"task": task, "reward": reward, "trajectory": trajectory}))
            sys.stdout.flush()
        await job.stop()  # only now: until the batch is safe, the sandboxes are its checkpoint


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="An RL-style loop that survives `kill -9`.")
    parser.add_argument("job", help="a new name for a new run, or an unfinished run's to go on")
    parser.add_argument("--lease", type=float, default=10.0, metavar="SECONDS")
    arguments = parser.parse_args()
    asyncio.run(train(arguments.job, arguments.lease))
