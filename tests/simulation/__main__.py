"""Run seeds of the simulation. For example: python -m tests.simulation 17 --trace"""

import argparse
import sys

from tests.simulation.bugs import BUGS
from tests.simulation.run import run


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("--count", type=int, default=1, help="run so many seeds, from this one on")
    parser.add_argument("--length", type=int, default=1, help="times the usual faults and users")
    parser.add_argument("--bug", choices=BUGS, metavar="BUG", help=f"plant: {', '.join(BUGS)}")
    parser.add_argument("--trace", action="store_true", help="print each event, call and fault")
    options = parser.parse_args()
    if options.count < 1 or options.length < 1:
        parser.error("--count and --length must be at least 1")
    failed = False
    for seed in range(options.seed, options.seed + options.count):
        outcome = run(seed, length=options.length, bug=options.bug, trace=options.trace)
        print(outcome.failure or f"seed {seed}: ok, log {outcome.log_sha256}", flush=True)
        failed |= outcome.failure is not None
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
