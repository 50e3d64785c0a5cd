"""Serve under lasting load, and under overload: `python benchmarks/serve_load.py soak|overload`.

soak      1,000 connections on a chain of three (FastAPI and two more deployments, two replicas
          each), with a rolling update of all three halfway. It prints threads and memory as it
          goes, and fails if a request fails or if either grows. It needs `wrk`.
overload  Requests arrive at a fixed rate, answered or not, at multiples of what a deployment with
          a bounded queue can serve. Latency counts from when each request was due. It fails if the
          99th percentile of accepted requests grows with the overload.
"""

import argparse
import asyncio
import gc
import re
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import uvloop
from fastapi import FastAPI

import mesh
from mesh import serve

MIB = 1 << 20
CONNECTIONS, SAMPLES = 1000, 20
SERVICE_S, SLOTS, QUEUE = 0.05, 10, 20  # A capacity of 200 requests a second.
MEMORY_GROWTH, LATENCY_GROWTH = 1.1, 1.25  # The most that still counts as flat.
COUNT_ANSWERS = """
local threads = {}
answers = {}
function setup(thread) table.insert(threads, thread) end
function response(status, headers, body)
  local key = status .. " " .. body
  answers[key] = (answers[key] or 0) + 1
end
function done()
  for key, count in pairs(threads[1]:get("answers")) do
    print("answer " .. key .. " x " .. count)
  end
end
"""

api = FastAPI()
stage = serve.deployment(
    num_replicas=2, max_ongoing_requests=100, ray_actor_options={"num_cpus": 0}
)


@stage
class Split:
    async def words(self, text):
        return text.split("-")


@stage
class Count:
    def __call__(self, words):
        return len(words)


@stage
@serve.ingress(api)
class Front:
    def __init__(self, version, split, count):
        self.version, self.split, self.count = version, split, count

    @api.get("/")
    async def answer(self, text: str):
        words = self.split.options(method_name="words").remote(text)
        return [self.version, await self.count.remote(words)]


@serve.deployment(max_ongoing_requests=SLOTS, max_queued_requests=QUEUE)
async def slow(request):
    await asyncio.sleep(SERVICE_S)
    return "done"


def footprint():
    """Of mesh's processes: how many there are, their threads, and their memory (PSS) in MiB."""
    count = threads = memory = 0
    for process in psutil.Process().children(recursive=True):
        try:
            if process.name() != "wrk" and process.status() != psutil.STATUS_ZOMBIE:
                memory += process.memory_full_info().pss
                threads, count = threads + process.num_threads(), count + 1
        except psutil.NoSuchProcess:
            continue
    return count, threads, memory / MIB


def soak(port, seconds):
    def deploy(version):
        serve.run(Front.bind(version, Split.bind(), Count.bind()))

    deploy(1)
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script, ThreadPoolExecutor(1) as pool:
        script.write(COUNT_ANSWERS)
        script.flush()
        command = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "--timeout=60s", "--latency"]
        command += ["-s", script.name, f"http://127.0.0.1:{port}/?text=a-b-c"]
        wrk, began, samples = subprocess.Popen(command, stdout=subprocess.PIPE), time.time(), []
        print(" time, s  processes  threads  memory, MiB")
        for number in range(1, SAMPLES):
            time.sleep(max(0, began + number * seconds / SAMPLES - time.time()))
            samples.append(footprint())
            print(
                "{:8.0f} {:10} {:8} {:12.0f}".format(time.time() - began, *samples[-1]), flush=True
            )
            if number == SAMPLES // 2:
                update = pool.submit(deploy, 2)
        print(output := wrk.communicate()[0].decode())
        update.result()
    early, last = samples[2], samples[-1]
    answers = set(re.findall(r"^answer (.*) x \d+$", output, re.MULTILINE))
    checks = {
        "no request failed": "Socket errors" not in output
        and answers <= {"200 [1,3]", "200 [2,3]"},
        "both versions answered": len(answers) >= 2,
        "threads are flat": last[1] <= early[1],
        "memory is flat": last[2] <= MEMORY_GROWTH * early[2],
    }
    return checks


async def offer(port, rate, seconds):
    """Returns each request's status and latency."""
    idle, loop = [], asyncio.get_running_loop()

    async def request(due):
        reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET / HTTP/1.1\r\nhost: bench\r\n\r\n")
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        idle.append((reader, writer))
        return int(head[9:12]), time.monotonic() - due

    began, requests = time.monotonic(), []
    for number in range(int(rate * seconds)):
        if (early := began + number / rate - time.monotonic()) > 0:
            await asyncio.sleep(max(early, 0.001))
        requests.append(loop.create_task(request(min(began + number / rate, time.monotonic()))))
    results = await asyncio.gather(*requests)
    for _, writer in idle:
        writer.close()
    return results


def overload(port, seconds):
    def p99_ms(latencies):
        return 1000 * statistics.quantiles(latencies, n=100)[-1] if len(latencies) > 1 else 0

    serve.run(slow.bind())
    gc.disable()  # This client's own pauses would count as the server's.
    capacity, percentiles, statuses = SLOTS / SERVICE_S, {}, set()
    print("load  offered/s  accepted/s  p99 accepted, ms  p99 refused, ms")
    for multiple in (0.5, 2, 5, 10):
        results = uvloop.run(offer(port, multiple * capacity, seconds))
        statuses |= {status for status, _ in results}
        accepted, refused = ([s for status, s in results if status == code] for code in (200, 503))
        percentiles[multiple] = p99_ms(accepted)
        print(
            f"{multiple:3}x {multiple * capacity:10.0f} {len(accepted) / seconds:11.0f} "
            f"{percentiles[multiple]:17.0f} {p99_ms(refused):16.1f}"
        )
    return {
        "every answer was 200 or 503": statuses == {200, 503},
        "the 99th percentile is flat": percentiles[10] <= LATENCY_GROWTH * percentiles[2],
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("case", choices=["soak", "overload"])
    parser.add_argument("--seconds", type=int, help="300 for the soak; 5 for each rate of overload")
    arguments = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65536), most_files))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    mesh.init("local")
    serve.start(http_options={"port": port}, logging_config={"enable_access_log": False})
    if arguments.case == "soak":
        checks = soak(port, arguments.seconds or 300)
    else:
        checks = overload(port, arguments.seconds or 5)
    mesh.shutdown()
    for claim, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED':7}{claim}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
