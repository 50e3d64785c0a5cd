"""Groups of separate drivers on separate hosts."""

import pytest

from tests.hosts import Hosts

MEMBER = """
import sys
import mesh
import numpy as np
from mesh.util import collective

mesh.init(address="auto")
rank = int(sys.argv[1])
collective.init_collective_group(2, rank, "gloo", namespace="shared")
collective.allreduce(values := np.full(500_000, rank + 1))
print(*set(values.tolist()))
input()
try:
    collective.barrier()
except collective.MemberLostError as error:
    print("lost", error.rank)
"""


@pytest.mark.slow
def test_drivers_form_a_group_and_notice_a_silent_cut():
    with Hosts(2) as (a, b):
        b.start_node("--address", a.start_node("--head")["address"])
        members = [host.python(MEMBER, rank) for rank, host in enumerate((a, b))]
        assert [member.stdout.readline() for member in members] == ["3\n"] * 2
        a.cut(b)
        for member in members:
            print(file=member.stdin, flush=True)
        assert [member.stdout.readline() for member in members] == ["lost 1\n", "lost 0\n"]
