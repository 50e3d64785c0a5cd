"""A job to break things under. It works on both nodes until a line arrives on its input."""

import select
import sys

import mesh

BLOCK_BYTES, BLOCKS = 1_000_000, 8


@mesh.remote(scheduling_strategy="SPREAD")
def make(number):
    return bytes([number]) * BLOCK_BYTES


@mesh.remote(scheduling_strategy="SPREAD")
def add_up(block):
    return sum(block), mesh.get_runtime_context().get_node_id()


@mesh.remote(num_cpus=0)
class Tally:
    total = 0

    def add(self, amount):
        self.total += amount
        return self.total


def one_round(blocks):
    """Adds the blocks to the tally, and returns the nodes that did the work."""
    sums = mesh.get([add_up.remote(block) for block in blocks])
    mesh.get([tally.add.remote(amount) for amount, _ in sums])
    return {node for _, node in sums}


mesh.init()
tally = Tally.remote()
# These last throughout, so whichever of them a fault destroys has to be rebuilt.
kept = [make.remote(number) for number in range(BLOCKS)]
mesh.wait(kept, num_returns=BLOCKS, fetch_local=False)
rounds, nodes = 0, set()
while not select.select([sys.stdin], [], [], 0)[0]:
    both_before = len(nodes) > 1
    nodes |= one_round([make.remote(number) for number in range(BLOCKS)])
    rounds += 1
    if len(nodes) > 1 and not both_before:
        print("running")
    if len(nodes) == 1 and rounds > 100:
        sys.exit("only one node does any work")
one_round(kept)
total = mesh.get(tally.add.remote(0))
expected = (rounds + 1) * BLOCK_BYTES * sum(range(BLOCKS))
print(f"{'right' if total == expected else 'WRONG'}: {total:,} after {rounds} rounds")
