"""mesh.rpc beside torch RPC, with the same script: `python benchmarks/rpc_calls.py [--turns N]`.

Each turn starts two peers on this machine for mesh, and then two for torch. Rank 0 calls rank 1.
A turn's figure is the median of its rounds, and the table has the median of the turns. The tensor
is summed by the callee, so that every byte of it is read.
"""

import argparse
import importlib
import json
import os
import socket
import statistics
import subprocess
import sys
import time

import torch

MODULES = {"mesh": "mesh.rpc", "torch": "torch.distributed.rpc"}
ROUNDS, TENSOR_BYTES = 5, 64 << 20


def increment(number):
    return number + 1


def total(tensor):
    return tensor.sum().item()


def rate(step, count):
    step()
    seconds = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - began)
    return count / statistics.median(seconds)


def measure(rpc):
    tensor = torch.ones(TENSOR_BYTES // 4)

    def one_by_one():
        assert [rpc.rpc_sync("callee", increment, (n,)) for n in range(1000)] == [*range(1, 1001)]

    def at_once():
        futures = [rpc.rpc_async("callee", increment, (n,)) for n in range(3000)]
        assert [future.wait() for future in futures] == [*range(1, 3001)]

    def large():
        for _ in range(5):
            assert rpc.rpc_sync("callee", total, (tensor,)) == len(tensor)

    return {
        "round trips/s": rate(one_by_one, 1000),
        "calls/s, 3,000 at once": rate(at_once, 3000),
        "64 MiB tensors/s": rate(large, 5),
    }


def be_peer(library, rank):
    rpc = importlib.import_module(MODULES[library])
    rpc.init_rpc(("caller", "callee")[rank], rank=rank, world_size=2)
    if rank == 0:
        print(json.dumps(measure(rpc)))
    rpc.shutdown()


def turn(library):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    environment |= {"TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment.pop("MESH_ADDRESS", None)
    command = [sys.executable, "-W", "ignore", __file__, "--peer", library, "--rank"]
    with subprocess.Popen([*command, "1"], env=environment) as callee:
        try:
            return json.loads(subprocess.check_output([*command, "0"], env=environment))
        except BaseException:
            callee.kill()
            raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--peer", choices=MODULES, help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        be_peer(options.peer, options.rank)
        return
    turns = [{library: turn(library) for library in MODULES} for _ in range(options.turns)]
    print(f"{'':24}{'mesh':>10}{'torch':>10}{'ratio':>8}")
    for case in turns[0]["mesh"]:
        ours, theirs = (statistics.median(t[library][case] for t in turns) for library in MODULES)
        print(f"{case:24}{ours:10,.0f}{theirs:10,.0f}{ours / theirs:8.2f}")


if __name__ == "__main__":
    main()
