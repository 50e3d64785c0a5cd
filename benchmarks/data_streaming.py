"""Ten stores of data through `map_batches`: `python benchmarks/data_streaming.py [mesh|ray]`.

The rows are made, transformed by tasks, transformed again by a pool of actors, and summed in the
driver. After each tenth, memory is taken as the proportional set size of the driver and all of its
descendants, which counts the store's pages once. Flat memory means that the last tenths are level.
"""

import argparse
import importlib
import time

import numpy as np
import psutil

MIB = 1 << 20
STORE_BYTES, ROW_VALUES = 256 * MIB, 1024
ROWS = 10 * STORE_BYTES // (8 * ROW_VALUES)


def double(batch):
    return {"data": batch["data"] * 2}


class AddOne:
    def __call__(self, batch):
        return {"data": batch["data"] + 1}


def memory_and_writes():
    """Return MiB in use, and MiB written to disk, which is what spilling would show in."""
    used = written = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        try:
            used += process.memory_full_info().pss
            written += process.io_counters().write_bytes
        except psutil.Error:  # It has just ended.
            continue
    return used // MIB, written // MIB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=["mesh", "ray"], nargs="?", default="mesh")
    name = parser.parse_args().runtime
    runtime, data = importlib.import_module(name), importlib.import_module(f"{name}.data")
    runtime.init(num_cpus=2, object_store_memory=STORE_BYTES, include_dashboard=False)
    rows = data.range_tensor(ROWS, shape=(ROW_VALUES,)).map_batches(double)
    rows = rows.map_batches(AddOne, compute=data.ActorPoolStrategy(size=1))
    began, seen, total, samples = time.perf_counter(), 0, 0, []
    for batch in rows.iter_batches(batch_size=1024):
        seen += len(batch["data"])
        total += int(np.sum(batch["data"][:, -1]))
        if seen * 10 >= ROWS * (len(samples) + 1):
            samples.append(memory_and_writes())
    seconds = time.perf_counter() - began
    assert (seen, total) == (ROWS, ROWS**2)
    print(f"{name}: {10 * STORE_BYTES // MIB} MiB in {seconds:.1f} s")
    print("MiB in use after each tenth:", *(used for used, _ in samples))
    print("MiB written to disk:", max(written for _, written in samples))
    runtime.shutdown()


if __name__ == "__main__":
    main()
