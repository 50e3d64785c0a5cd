import os

import mesh
from mesh import data


def test_a_remote_driver_feeds_workers_that_hold_every_cpu(cluster):
    @mesh.remote(num_cpus=1)
    class Worker:
        def read(self, shard):
            return list(shard.materialize().to_pandas()["item"])

    class Model:
        def __call__(self, batch):
            return {"device": [os.environ["CUDA_VISIBLE_DEVICES"]] * len(batch["item"])}

    head = cluster.add_node(num_cpus=1)
    cluster.add_node(num_cpus=1, num_gpus=1)
    mesh.init(address=f"mesh://127.0.0.1:{head.node_manager_port}")
    workers = [Worker.remote() for _ in range(2)]
    rows = data.from_items(range(101)).map(lambda row: {"item": -row["item"]})
    shards = rows.streaming_split(2, equal=True)
    left, right = mesh.get([w.read.remote(s) for w, s in zip(workers, shards, strict=True)])
    assert len(left) == len(right) == 50
    assert sorted(left + right) == list(range(-99, 1))
    (device,) = set(rows.map_batches(Model, batch_size=16, num_gpus=1).to_pandas()["device"])
    assert device
