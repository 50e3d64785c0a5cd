"""Questions about the cluster."""

from typing import Any

from mesh import _lowlevel


def get_node_ip_address(address: str | None = None) -> str:
    """Return the address by which other nodes reach this one.

    Ray takes an outside `address` to find the route by. A node of mesh knows its own address.
    """
    return _lowlevel.node_ip()


def list_named_actors(all_namespaces: bool = False) -> list[Any]:
    """Return the names of the live named actors in this job's namespace.

    With `all_namespaces`, return a `{"namespace": ..., "name": ...}` for each in the cluster.
    """
    actors = _lowlevel.named_actors(all_namespaces)
    if all_namespaces:
        return [{"name": name, "namespace": namespace} for namespace, name in actors]
    return [name for _, name in actors]
