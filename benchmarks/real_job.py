"""The README's example at a grain of about 1 ms a task, on mesh or on Ray, beside a plain loop.

python benchmarks/real_job.py mesh
"""

import importlib
import runpy
import statistics
import sys
import sysconfig
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "word_stats.py"
PIECE = 30_000  # Characters for one task.


def timed(work):
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def main():
    rt = sys.modules["mesh"] = importlib.import_module(sys.argv[1] if len(sys.argv) > 1 else "mesh")
    if not hasattr(rt, "progress"):
        rt.progress = lambda refs, _: refs
    example = runpy.run_path(str(EXAMPLE), run_name="word_stats")
    texts = example["read_texts"](Path(sysconfig.get_path("stdlib")))
    pieces = [text[at : at + PIECE] for text in texts for at in range(0, len(text), PIECE)]
    expected, loop_s = timed(lambda: example["count_words"](pieces, example["SKIPPED"]))
    print(f"a plain loop: {loop_s:.2f} s, or {loop_s / len(pieces) * 1000:.2f} ms a piece")
    rt.init(num_cpus=2, include_dashboard=False)
    runs = [timed(lambda: example["word_stats"](pieces, 1)[0]) for _ in range(4)]
    rt.shutdown()
    assert all(words == expected for words, _ in runs)
    median_s = statistics.median(seconds for _, seconds in runs[1:])
    print(f"{len(pieces):,} tasks on {rt.__name__}: {median_s:.2f} s")


if __name__ == "__main__":
    main()
