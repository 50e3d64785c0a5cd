"""A checked workload on real hosts while processes, nodes and links fail. It needs root.

python -m tests.chaos --seconds 1200 --seed 1
"""

import argparse
import random
import sys
import tempfile

from tests.chaos.run import run

parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__.splitlines()[0])
parser.add_argument("--seed", type=int, default=random.randrange(10**6))
parser.add_argument("--seconds", type=float, default=120, help="how long faults go on")
parser.add_argument("--every", type=float, default=5, help="seconds between faults, on average")
options = parser.parse_args()
if not 0 < options.every <= options.seconds:
    parser.error("--every must be above 0, and no more than --seconds")
folder = tempfile.mkdtemp(prefix="chaos-")
print(f"seed {options.seed}, logs in {folder}", flush=True)
report = run(options.seed, options.seconds, folder, options.every)
print(report)
sys.exit(any(report.problems().values()))
