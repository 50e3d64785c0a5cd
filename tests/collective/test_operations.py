"""The operations over real sockets, with a thread for each member."""

import itertools
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mesh.util.collective import _links, _peer
from mesh.util.collective._host_group import HostGroup
from mesh.util.collective._links import Links
from mesh.util.collective.types import (
    CollectiveError,
    CollectiveTimeoutError,
    MemberLostError,
    ReduceOp,
)
from tests.support import until

LARGE = 100_003  # Elements: past every threshold, and no multiple of a group's size.


@pytest.fixture
def connect():
    made = []

    def groups(size, timeout_s=60):
        sockets = [{} for _ in range(size)]
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for low, high in itertools.combinations(range(size), 2):
                sockets[low][high] = socket.create_connection(listener.getsockname())
                sockets[high][low] = listener.accept()[0]
        made.extend(HostGroup(Links("g", r, sockets[r]), timeout_s) for r in range(size))
        return made[-size:]

    yield groups
    for group in made:
        group.close()


def together(groups, action):
    """Each member's result, or its error."""
    with ThreadPoolExecutor(len(groups)) as threads:
        futures = [threads.submit(action, group) for group in groups]
        return [future.exception() or future.result() for future in futures]


@pytest.mark.parametrize("size", [1, 2, 3, 6, 8])
@pytest.mark.parametrize("length", [0, 5, LARGE])
def test_every_operation_agrees_with_numpy(connect, size, length):
    data = np.random.default_rng(size).integers(1, 9, (size, size, length))
    own, same = data[:, 0], np.testing.assert_array_equal

    def member(group):
        rank = group.rank
        for op, combine in zip(ReduceOp, (np.sum, np.prod, np.min, np.max), strict=True):
            group.allreduce(tensor := own[rank].copy(), op)
            same(tensor, combine(own, axis=0))
        for root in range(size):
            group.broadcast(tensor := own[rank].copy(), root)
            same(tensor, own[root])
        root = size // 2
        group.reduce(tensor := own[rank].copy(), root, ReduceOp.SUM)
        same(tensor, own.sum(axis=0) if rank == root else own[rank])
        group.allgather(list(everyones := np.empty_like(own)), own[rank])
        same(everyones, own)
        group.reducescatter(tensor, list(data[rank]), ReduceOp.MAX)
        same(tensor, data[:, rank].max(axis=0))
        group.gather(list(everyones := np.zeros_like(own)), own[rank], root)
        same(everyones, own * (rank == root))
        group.scatter(tensor, list(data[root]) if rank == root else [], root)
        same(tensor, data[root, rank])
        group.barrier()

    assert together(connect(size), member) == [None] * size


@pytest.mark.parametrize("length", [100, LARGE])
def test_members_end_with_the_same_bits(connect, length):
    data = np.random.default_rng(0).normal(size=(5, length)).astype("f4")
    together(connect(5), lambda group: group.allreduce(data[group.rank], ReduceOp.SUM))
    assert (data == data[0]).all()


def test_strided_and_scalar_arrays_are_written_in_place(connect):
    def member(group):
        matrix, scalar = np.arange(12.0).reshape(3, 4), np.array(2)
        group.allreduce(matrix.T[::2], ReduceOp.SUM)
        group.allreduce(scalar, ReduceOp.SUM)
        return matrix[0].tolist(), int(scalar)

    assert together(connect(2), member) == [([0, 1, 4, 3], 4)] * 2


def test_an_unreceived_send_does_not_hold_up_collectives(connect):
    def member(group):
        other, received = 1 - group.rank, np.empty(LARGE)
        sending = group.isend(np.full(LARGE, float(group.rank)), other)
        group.barrier()
        assert not sending.is_completed()
        group.barrier()
        group.irecv(received, other).wait()
        sending.wait()
        return set(received)

    assert together(connect(2), member) == [{1}, {0}]


def test_sends_keep_their_order_and_run_only_so_far_ahead(connect):
    sender, receiver = connect(2)
    lengths = [1] * 300 + [LARGE, 1, LARGE] * 30
    sends = [sender.isend(np.full(length, at), 1) for at, length in enumerate(lengths)]
    sends[_peer.EAGER_MESSAGES - 1].wait()
    assert sum(send.is_completed() for send in sends) == _peer.EAGER_MESSAGES
    for at, length in enumerate(lengths):
        receiver.irecv(tensor := np.empty(length, int), 0).wait()
        assert (tensor == at).all()


@pytest.mark.parametrize("lengths", [(3, 4), (3, LARGE), (LARGE, 3), (LARGE, LARGE + 1)])
def test_different_sizes_are_named(connect, lengths):
    errors = together(connect(2), lambda g: g.allreduce(np.ones(lengths[g.rank]), ReduceOp.SUM))
    for error in errors:
        assert isinstance(error, CollectiveError)
        assert all(f"{length} x float64" in str(error) for length in lengths)


def test_different_operations_are_named_to_everyone(connect):
    def member(group):
        return group.barrier() if group.rank == 3 else group.allreduce(np.ones(2), ReduceOp.SUM)

    assert all("rank 3 is in barrier" in str(error) for error in together(connect(4), member))


def test_a_leaver_fails_only_what_needs_it(connect):
    *rest, leaver = groups = connect(4)
    leaver.isend(np.ones(3), 0).wait()
    leaver.close()
    for error in together(rest, HostGroup.barrier):
        assert isinstance(error, MemberLostError) and error.rank == 3 and "left" in str(error)
    groups[0].irecv(last_words := np.zeros(3), 3).wait()
    groups[1].isend(last_words, 2).wait()
    groups[2].irecv(passed_on := np.zeros(3), 1).wait()
    assert passed_on.tolist() == [1, 1, 1]


def test_a_timeout_names_the_latecomer_and_ends_the_group(connect):
    early, late = connect(2, timeout_s=0.05)
    with pytest.raises(CollectiveTimeoutError, match="for rank 1 in barrier"):
        early.barrier()
    until(late._links.collective_error)
    with pytest.raises(CollectiveTimeoutError, match="for rank 1 in barrier"):
        late.barrier()


def test_a_wait_can_be_taken_up_again_and_says_whom_it_waits_for(connect, monkeypatch, caplog):
    monkeypatch.setattr(_links, "NOTICE_INTERVAL_S", 0.01)
    receiver, sender = connect(2)
    receiving = receiver.irecv(tensor := np.zeros(1), 1)
    with pytest.raises(TimeoutError):
        receiving.wait(0.05)
    assert "for rank 1 in a send or recv of 1 x float64" in caplog.text
    sender.isend(np.ones(1), 0)
    receiving.wait()
    assert tensor == 1
