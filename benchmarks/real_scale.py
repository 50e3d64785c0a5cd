"""Sockets and threads of each kind of process, on a small cluster and on a large one.

    python benchmarks/real_scale.py            6 nodes, then 60, with 20 workers each
    python benchmarks/real_scale.py 3 12       other sizes

Every worker runs at once and reads one shared object, under a hard limit of 1,024 open files. It
fails if a node is taken for dead, or if a process has more threads, or more sockets besides its
links to other nodes, in a larger cluster than in the first.
"""

import argparse
import contextlib
import fcntl
import os
import resource
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil

import mesh
from mesh.cluster_utils import Cluster

WORKERS_PER_NODE, OPEN_FILES, IDLE_S, PATIENCE_S = 20, 1024, 10, 600
KINDS = ("driver", "worker", "template", "pool", "store", "node", "head's node", "gcs")


@mesh.remote(max_retries=0)
def attend(number, shared, folder):
    (folder / str(number)).touch()
    with open(folder.parent / "gate") as gate:
        fcntl.flock(gate, fcntl.LOCK_SH)  # Waits at no cost in CPU.
    return os.getpid(), shared[number]


def processes(cluster):
    kinds = defaultdict(list, driver=[psutil.Process()])
    head = cluster._pid("node", cluster.head_node)
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # A worker that was not needed.
            kind = "head's node" if process.pid == head else process.name().removeprefix("mesh-")
            kinds[kind].append(process)
    return kinds


def count(process, peers):
    """Threads, local sockets, the processes that it has TCP links with, and all descriptors."""
    targets = [
        os.readlink(path) for path in Path(f"/proc/{process.pid}/fd").iterdir() if path.exists()
    ]
    sockets = sum(target.startswith("socket:") for target in targets)
    links = Counter(peers[process.pid])
    listeners = links.pop(None, 0)
    # Two managers that first speak at the same moment each open a connection.
    assert listeners <= 1 and max(links.values(), default=0) <= 2, f"{process} has {links}"
    return process.num_threads(), sockets - len(peers[process.pid]), len(links), len(targets)


def most_of_each_kind(cluster):
    connections = [each for each in psutil.net_connections("tcp") if each.pid]
    owners = {(each.laddr, each.raddr): each.pid for each in connections}
    peers = defaultdict(list)
    for each in connections:
        peers[each.pid].append(owners.get((each.raddr, each.laddr)))
    kinds = processes(cluster)
    return {
        kind: [max(column) for column in zip(*(count(p, peers) for p in kinds[kind]), strict=True)]
        for kind in KINDS
    }


def cpu_s(group):
    return sum(sum(process.cpu_times()[:2]) for process in group)


def report_idle_cpu(cluster, nodes):
    kinds = processes(cluster)
    groups = {kind: kinds[kind] for kind in ("node", "store", "pool", "gcs")}
    before = {kind: cpu_s(group) for kind, group in groups.items()}
    time.sleep(IDLE_S)
    shares = (f"{k} {(cpu_s(g) - before[k]) / IDLE_S / len(g):.2%}" for k, g in groups.items())
    print(f"{nodes} idle nodes, of a core for each process: {', '.join(shares)}", flush=True)


def measure(nodes, folder):
    workers, shared, present = nodes * WORKERS_PER_NODE, os.urandom(50_000), folder / "present"
    present.mkdir()
    with Cluster() as cluster, open(folder / "gate", "w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        began = time.monotonic()
        for _ in range(nodes):
            cluster.add_node(num_cpus=WORKERS_PER_NODE, object_store_memory=80 << 20)
        print(f"{nodes} nodes joined, one by one, in {time.monotonic() - began:.1f} s", flush=True)
        report_idle_cpu(cluster, nodes)
        cluster.connect()
        began, ref = time.monotonic(), mesh.put(shared)
        refs = [attend.remote(number, ref, present) for number in range(workers)]
        while (running := len(os.listdir(present))) < workers:
            assert time.monotonic() < began + PATIENCE_S, f"only {running} workers have started"
            mesh.get(mesh.wait(refs, timeout=0.5)[0])  # Only a failure ends a task this early.
        print(f"{workers:,} workers ran at once after {time.monotonic() - began:.1f} s", flush=True)
        most = most_of_each_kind(cluster)
        fcntl.flock(gate, fcntl.LOCK_UN)
        pids, read = zip(*mesh.get(refs, timeout=PATIENCE_S), strict=True)
        assert len(set(pids)) == workers and bytes(read) == shared[:workers]
        assert [node["Alive"] for node in mesh.nodes()] == [True] * nodes
    return most


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("nodes", type=int, nargs="*", default=[6, 60])
    sizes = sorted(parser.parse_args().nodes)
    if sizes[0] < 2:
        parser.error("a cluster needs 2 nodes or more")
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    results = []
    for nodes in sizes:
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(nodes, Path(folder)))
    print(f"\nThe most in any one process, with {' / '.join(map(str, sizes))} nodes\n")
    print("| Process | Threads | Local sockets | TCP peers | Descriptors |\n|---|---|---|---|---|")
    for kind in KINDS:
        columns = zip(*(most[kind] for most in results), strict=True)
        print("|", " | ".join([kind, *(" / ".join(map(str, each)) for each in columns)]), "|")
    for nodes, most in zip(sizes, results, strict=True):
        for kind in KINDS:
            (threads, local, tcp, _), first = most[kind], results[0][kind]
            per_node = kind in ("gcs", "head's node")
            assert threads <= first[0] and local <= first[1], f"{kind} grows with the cluster"
            assert tcp <= first[2] + per_node * nodes, f"{kind} has too many links"


if __name__ == "__main__":
    main()
