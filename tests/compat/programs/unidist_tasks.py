"""unidist, on its Ray back end or on its serial one: `unidist_tasks.py ray|serial`."""

import os
import sys

os.environ |= {"UNIDIST_BACKEND": "ray" if sys.argv[1] == "ray" else "pyseq", "UNIDIST_CPUS": "2"}

import unidist

unidist.init()


@unidist.remote(num_returns=2)
def split(numbers, divisor):
    return [n for n in numbers if n % divisor], [n for n in numbers if not n % divisor]


@unidist.remote
class Total:
    def __init__(self):
        self.total = 0

    def add(self, numbers):
        self.total += sum(numbers)
        return self.total


rest, total, totals = unidist.put(list(range(2, 10_000))), Total.remote(), []
for divisor in (2, 3, 5, 7):
    rest, multiples = split.remote(rest, divisor)
    totals.append(total.add.remote(multiples))
ready, _ = unidist.wait(totals, num_returns=4)
print("result:", len(ready), unidist.get(totals), len(unidist.get(rest)))
print("elsewhere:", unidist.get(unidist.remote(lambda: os.getpid()).remote()) != os.getpid())
