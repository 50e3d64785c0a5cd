"""The same DDP loop on two workers: `python benchmarks/train_steps.py mesh|ray|torchrun`.

"First step" runs from `fit()` on a runtime that is already up, or from starting torchrun, until the
slower rank has finished its first step. "Step" is rank 0's median of the steps after the warm-up.
"Report" is the mean cost of `train.report` with metrics alone, taken after the steps.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

WORKERS, WARM_UP, STEPS, REPORTS = 2, 20, 200, 10


def steps(wrap):
    import torch

    torch.manual_seed(0)
    layers = [part for _ in range(3) for part in (torch.nn.Linear(512, 512), torch.nn.ReLU())]
    model, batch = wrap(torch.nn.Sequential(*layers)), torch.rand(128, 512)
    optimiser, ends = torch.optim.SGD(model.parameters(), lr=0.001), []
    for _ in range(WARM_UP + STEPS):
        optimiser.zero_grad()
        model(batch).square().mean().backward()
        optimiser.step()
        ends.append(time.time())
    first = torch.tensor(ends[0], dtype=torch.float64)
    torch.distributed.all_reduce(first, torch.distributed.ReduceOp.MAX)
    times = [ends[at] - ends[at - 1] for at in range(WARM_UP, len(ends))]
    return {"first": first.item(), "step": statistics.median(times)}


def train_loop(config):
    train = importlib.import_module(f"{config['runtime']}.train")
    figures = steps(importlib.import_module(f"{config['runtime']}.train.torch").prepare_model)
    began = time.perf_counter()
    for number in range(REPORTS):
        train.report({"number": number})
    return figures | {"report": (time.perf_counter() - began) / REPORTS}


def under_a_trainer(name):
    train = importlib.import_module(f"{name}.train")
    with tempfile.TemporaryDirectory() as storage:
        trainer = importlib.import_module(f"{name}.train.torch").TorchTrainer(
            train_loop,
            train_loop_config={"runtime": name},
            scaling_config=train.ScalingConfig(num_workers=WORKERS),
            run_config=train.RunConfig(storage_path=storage),
        )
        return time.time(), trainer.fit().return_value


def under_torchrun():
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={WORKERS}"]
    command += ["--standalone", "--local-addr=127.0.0.1", __file__, "rank"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return time.time(), json.loads(subprocess.check_output(command, env=environment))


def as_a_rank_of_torchrun():
    import torch

    torch.distributed.init_process_group("gloo")
    figures = steps(torch.nn.parallel.DistributedDataParallel)
    if torch.distributed.get_rank() == 0:
        print(json.dumps(figures))
    torch.distributed.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=["mesh", "ray", "torchrun", "rank"])
    name = parser.parse_args().runtime
    if name == "rank":
        return as_a_rank_of_torchrun()
    if name == "torchrun":
        began, figures = under_torchrun()
    else:
        runtime = importlib.import_module(name)
        runtime.init(num_cpus=WORKERS, include_dashboard=False)
        began, figures = under_a_trainer(name)
        runtime.shutdown()
    report = f", report {1000 * figures['report']:.1f} ms" if "report" in figures else ""
    first_s, step_ms = figures["first"] - began, 1000 * figures["step"]
    print(f"{name}: first step {first_s:.2f} s, step {step_ms:.2f} ms{report}")


if __name__ == "__main__":
    main()
