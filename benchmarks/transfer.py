"""1 GiB from one node to another over loopback: `python benchmarks/transfer.py [mesh|ray]`.

The time runs from submitting a task that takes the array on the second node until its result is
back. For mesh, each round also times a bare ZeroMQ socket, with CURVE and without, whose receiver
throws the bytes away.
"""

import argparse
import importlib
import multiprocessing
import statistics
import time

import numpy as np

MIB = 1 << 20
SIZE, FRAME_BYTES, ROUNDS = 1024 * MIB, MIB, 5


def send_frames(address, server_key):
    import zmq

    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        if server_key:
            socket.curve_serverkey = server_key
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.sndhwm = 16
        socket.connect(address)
        data = memoryview(np.ones(SIZE, np.uint8))
        socket.send(b"ready")
        for at in range(0, SIZE, FRAME_BYTES):
            socket.send(data[at : at + FRAME_BYTES], copy=False)
        socket.recv()


def bare_socket_s(curve):
    import zmq

    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        public = None
        if curve:
            public, socket.curve_secretkey = zmq.curve_keypair()
            socket.curve_server = True
        socket.rcvhwm = 16
        address = f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"
        spawn = multiprocessing.get_context("spawn")
        sender = spawn.Process(target=send_frames, args=(address, public))
        sender.start()
        socket.recv()
        began = time.perf_counter()
        for _ in range(SIZE // FRAME_BYTES):
            socket.recv(copy=False)
        took_s = time.perf_counter() - began
        socket.send(b"done")
        sender.join()
        return took_s


def transfer_s(runtime, last, array):
    ref = runtime.put(array)
    began = time.perf_counter()
    assert runtime.get(last.remote(ref)) == array[-1]
    return time.perf_counter() - began


def main(name):
    runtime = importlib.import_module(name)
    cluster = importlib.import_module(f"{name}.cluster_utils").Cluster()
    times = {name: []}
    try:
        cluster.add_node(num_cpus=1, object_store_memory=3 * SIZE)
        cluster.add_node(num_cpus=1, object_store_memory=3 * SIZE, resources={"far": 1})
        runtime.init(address=cluster.address)
        last = runtime.remote(resources={"far": 1})(lambda array: array[-1])
        transfer_s(runtime, last, np.arange(MIB))
        array = np.arange(SIZE // 8)
        for _ in range(ROUNDS):
            times[name].append(transfer_s(runtime, last, array))
            if name == "mesh":
                times.setdefault("bare CURVE", []).append(bare_socket_s(curve=True))
                times.setdefault("bare plain", []).append(bare_socket_s(curve=False))
    finally:
        runtime.shutdown()
        cluster.shutdown()
    rates = {what: [SIZE / MIB / s for s in seconds] for what, seconds in times.items()}
    medians = {what: statistics.median(each) for what, each in rates.items()}
    for what, each in rates.items():
        print(f"{what:<11}{medians[what]:7,.0f} MiB/s, the median of", *map(round, each))
    if name == "mesh":
        print(f"mesh moves {medians['mesh'] / medians['bare CURVE']:.0%} of what bare CURVE does")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runtime", nargs="?", choices=["mesh", "ray"], default="mesh")
    main(parser.parse_args().runtime)
