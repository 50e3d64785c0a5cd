from hypothesis import given, seed, settings
from hypothesis import strategies as st

from mesh._wire.limits import MIB
from mesh_store.allocator import Allocator

SIZES = st.integers(0, 300) | st.integers(0, 6 * MIB)
STEPS = st.lists(st.tuples(st.sampled_from(["take", "take", "free", "trim"]), SIZES), max_size=60)


@seed(1)
@settings(max_examples=150, deadline=None, database=None)
@given(st.integers(0, 20 * MIB), STEPS)
def test_blocks_never_overlap_or_leak_and_are_never_trimmed(capacity, steps):
    allocator, blocks = Allocator(capacity), {}
    for now, (action, number) in enumerate(steps):
        if action == "take" and (start := allocator.allocate(number)) is not None:
            assert start % 64 == 0 and start + number <= capacity
            assert all(start + number <= at or at + size <= start for at, size in blocks.items())
            blocks[start] = number
        elif action == "free" and blocks:
            start = list(blocks)[number % len(blocks)]
            allocator.free(start, blocks.pop(start), now)
        elif action == "trim":
            for start, length in allocator.trim(now, 4):
                assert all(start + length <= at or at + n <= start for at, n in blocks.items())
        allocator.check(blocks.items())
    for start, size in blocks.items():
        allocator.free(start, size, 0)
    assert allocator.used == 0
    assert capacity < 64 or allocator.allocate(allocator.capacity) == 0


def test_freed_blocks_are_used_before_untouched_ones():
    allocator = Allocator(100 * MIB)
    first, _ = allocator.allocate(10 * MIB), allocator.allocate(10 * MIB)
    assert not allocator.is_warm(first, 10 * MIB)
    allocator.free(first, 10 * MIB, 0)
    assert allocator.allocate(8 * MIB) == first and allocator.is_warm(first, 8 * MIB)


def test_a_block_in_constant_use_does_not_keep_its_neighbours_memory():
    allocator = Allocator(100 * MIB)
    allocator.free(allocator.allocate(20 * MIB), 20 * MIB, now=0)
    allocator.free(allocator.allocate(MIB), MIB, now=50)
    assert sum(length for _, length in allocator.trim(before=20, most=99)) == 18 * MIB
    assert not allocator.trim(before=20, most=99)
