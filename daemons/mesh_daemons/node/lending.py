"""Keeps objects alive while their refs travel between nodes.

1. A sends B a message with refs, holds them, and sends Confirm after it.
2. Acting on the message, B takes its own holds, and sends Borrow to the homes of new ones.
3. B answers Confirmed once those homes have answered.
4. Only then does A let go, so at no time does a home know of no holder.
"""

import itertools
from collections import defaultdict

from mesh._wire import ids
from mesh._wire.peers import Borrow, Borrowed, Confirm, Confirmed, Unborrow
from mesh_daemons.node.cluster import Cluster
from mesh_daemons.node.objects import Objects
from mesh_daemons.node.post import Post


class _Confirmation:
    __slots__ = ("left", "node", "token")

    def __init__(self, node: bytes, token: int, left: int) -> None:
        self.node, self.token, self.left = node, token, left


class Lending:
    def __init__(self, post: Post, cluster: Cluster, objects: Objects) -> None:
        self._post, self._cluster, self._objects = post, cluster, objects
        self._next_token = itertools.count().__next__
        self._in_transit: dict[int, tuple[bytes, tuple[bytes, ...]]] = {}
        self._borrowers: defaultdict[bytes, dict[bytes, None]] = defaultdict(dict)
        self._confirming: defaultdict[bytes, list[_Confirmation]] = defaultdict(list)

    def send(self, node: bytes, message: object, refs: tuple[bytes, ...]) -> None:
        self._post.outbox[node].append(message)
        if refs and node not in self._cluster.dead:
            token = self._next_token()
            self._in_transit[token] = (node, refs)
            self._objects.hold(refs)
            self._post.send(node, Confirm(token, refs))

    def on_confirm(self, node: bytes, confirm: Confirm) -> None:
        open_ = [each for each in confirm.objects if each in self._objects.unconfirmed]
        confirmation = _Confirmation(node, confirm.token, len(open_))
        for object_id in open_:
            self._confirming[object_id].append(confirmation)
        if not open_:
            self._post.send(node, Confirmed(confirm.token))

    def on_confirmed(self, _: bytes, confirmed: Confirmed) -> None:
        if (transit := self._in_transit.pop(confirmed.token, None)) is not None:
            self._objects.release(transit[1])

    def on_borrow(self, node: bytes, borrow: Borrow) -> None:
        if borrow.object not in self._borrowers[node]:
            self._borrowers[node][borrow.object] = None
            self._objects.hold((borrow.object,))
        self._post.send(node, Borrowed(borrow.object))

    def on_borrowed(self, _: bytes, borrowed: Borrowed) -> None:
        if self._objects.on_borrowed(borrowed.object):
            for confirmation in self._confirming.pop(borrowed.object, ()):
                confirmation.left -= 1
                if not confirmation.left:
                    self._post.send(confirmation.node, Confirmed(confirmation.token))

    def on_unborrow(self, node: bytes, unborrow: Unborrow) -> None:
        del self._borrowers[node][unborrow.object]
        if not self._borrowers[node]:
            del self._borrowers[node]
        self._objects.release((unborrow.object,))

    def on_node_gone(self, node: bytes) -> None:
        self._objects.release(self._borrowers.pop(node, {}))
        for token in [token for token, (to, _) in self._in_transit.items() if to == node]:
            self.on_confirmed(node, Confirmed(token))
        for object_id, count in list(self._objects.unconfirmed.items()):
            if object_id[: ids.NODE_BYTES] == node:
                for _ in range(count):
                    self.on_borrowed(node, Borrowed(object_id))

    def census(self) -> dict[str, int]:
        return {
            "in_transit": len(self._in_transit),
            "borrowers": len(self._borrowers),
            "confirming": len(self._confirming),
        }
