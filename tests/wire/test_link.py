import random

import pytest

from mesh._wire import link
from mesh._wire.events import Congested, Lost, Reachable, Restarted
from mesh._wire.limits import LINK_CREDIT_BYTES, MIB
from mesh._wire.link import Links
from mesh._wire.session import Reply


def carry(source, target, now, keep=lambda: True):
    frames, source.frames = source.frames, []
    return [m.request for _, frame in frames if keep() for m in target.receive(frame, now)[1]]


def events(links):
    found, links.events = [event for _, event in links.events], []
    return [(type(event), *event) for event in found]


@pytest.mark.parametrize("seed", range(20))
def test_delivery_is_ordered_and_exact_over_a_lossy_socket(seed):
    rng, a, b, got = random.Random(seed), Links(b"a", 1), Links(b"b", 1), []
    for step in range(600):
        now, lossy = step / 10, step < 400
        if step < 200:
            a.send(b"b", [Reply(step)], now)
        got += carry(a, b, now, lambda lossy=lossy: not lossy or rng.random() < 0.7)
        carry(b, a, now, lambda lossy=lossy: not lossy or rng.random() < 0.7)
        a.tick(now)
        b.tick(now)
    assert got == list(range(200))
    assert a.backlog_bytes(b"b") == 0


def test_a_silent_peer_is_reported_and_nothing_is_discarded():
    a, b = Links(b"a", 1, grace_s=5), Links(b"b", 1)
    a.send(b"b", [Reply(1)], 0)
    for tenth in range(70):
        a.frames.clear()
        a.tick(tenth / 10)
    assert events(a) == [(Reachable, False)]
    a.tick(7.6)
    assert carry(a, b, 8) + carry(b, a, 8) + carry(a, b, 8) == [1]
    assert events(a) == [(Reachable, True)]


def test_its_own_pause_is_not_the_peers_silence():
    a = Links(b"a", 1, grace_s=5)
    a.send(b"b", [Reply(1)], 0)
    a.tick(0)
    a.tick(100)
    assert events(a) == []


def test_a_new_incarnation_gets_what_the_old_had_not_acknowledged():
    a, old, new = Links(b"a", 1), Links(b"b", 1), Links(b"b", 2)
    a.send(b"b", [Reply(1)], 0)
    carry(a, old, 0)
    old.tick(0.1)
    carry(old, a, 0.1)
    a.send(b"b", [Reply(2)], 1)
    assert carry(a, new, 1) + carry(new, a, 1) + carry(a, new, 1) == [2]
    assert events(a) == [(Restarted,)]
    old.send(b"a", [Reply(3)], 2)
    assert carry(old, a, 2) == []


def test_credit_bounds_what_is_in_flight():
    a, b, got = Links(b"a", 1), Links(b"b", 1), []
    for number in range(40):
        a.send(b"b", [Reply(number, bytes(MIB))], 0)
    assert sum(len(frame) for _, frame in a.frames) < LINK_CREDIT_BYTES + 2 * MIB
    while a.frames:
        got += carry(a, b, 0)
        b.return_credit(b"a")
        carry(b, a, 0)
    assert got == list(range(40))
    assert events(a) == [(Congested, True), (Congested, False)]


def test_a_malformed_frame_costs_its_sender_the_link():
    a, b = Links(b"a", 1), Links(b"b", 1)
    a.send(b"b", [Reply("not a number")], 0)
    assert carry(a, b, 0) == []
    carry(b, a, 0)
    assert [event[0] for event in events(a) + events(b)] == [Lost, Lost]


def test_another_protocol_version_is_told_so(monkeypatch):
    a, b = Links(b"a", 1), Links(b"b", 1)
    with monkeypatch.context() as patch:
        patch.setattr(link, "PROTOCOL_VERSION", 999)
        a.send(b"b", [Reply(1)], 0)
    assert carry(a, b, 0) + carry(b, a, 0) == []
    assert "protocol version" in events(a)[0][1]
