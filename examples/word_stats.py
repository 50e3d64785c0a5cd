"""Word statistics for a folder of text: by default, Python's own standard library.

Tasks count the words of a few files each. They share one list of words to skip, which is stored
once, and an actor adds up their counts. With MESH_ADDRESS set, this runs on that cluster. Only this
program reads the files, so the nodes need no shared disk.
"""

import argparse
import keyword
import re
import sys
import sysconfig
import time
from collections import Counter
from pathlib import Path

import mesh

WORD = re.compile(r"[^\W\d_]{4,}")
COMMON = "been from have into only should than that them then there they this when which will"
SKIPPED = frozenset(f"{COMMON} self {' '.join(keyword.kwlist)}".lower().split())


def count_words(texts: list[str], skipped: frozenset[str]) -> Counter[str]:
    words = Counter(word for text in texts for word in WORD.findall(text.lower()))
    return Counter({word: count for word, count in words.items() if word not in skipped})


@mesh.remote
def count(texts: list[str], skipped: frozenset[str]) -> tuple[Counter[str], str]:
    return count_words(texts, skipped), mesh.get_runtime_context().get_node_id()


@mesh.remote
class Tally:
    def __init__(self) -> None:
        self.words: Counter[str] = Counter()
        self.tasks_by_node: Counter[str] = Counter()

    def add(self, counted: tuple[Counter[str], str]) -> None:
        words, node = counted
        self.words.update(words)
        self.tasks_by_node[node] += 1

    def totals(self) -> tuple[Counter[str], Counter[str]]:
        return self.words, self.tasks_by_node


def word_stats(texts: list[str], files_per_task: int) -> tuple[Counter[str], Counter[str]]:
    skipped = mesh.put(SKIPPED)
    tally = Tally.remote()
    batches = (texts[i : i + files_per_task] for i in range(0, len(texts), files_per_task))
    # Each count goes from its task straight to the actor, without coming back here.
    added = [tally.add.remote(count.remote(batch, skipped)) for batch in batches]
    mesh.get(mesh.progress(added, "Counting"))
    return mesh.get(tally.totals.remote())


def read_texts(folder: Path) -> list[str]:
    texts, unreadable = [], []
    for path in sorted(folder.rglob("*")):
        installed = {"site-packages", "dist-packages"} & set(path.relative_to(folder).parts)
        if (
            path.suffix.lower() in {".md", ".py", ".rst", ".txt"}
            and path.is_file()
            and not installed
        ):
            try:
                texts.append(path.read_text(encoding="utf-8-sig"))
            except (OSError, UnicodeDecodeError) as error:
                unreadable.append(f"{path}: {error}")
    if unreadable:
        print(f"Left out {len(unreadable)} unreadable, such as {unreadable[0]}", file=sys.stderr)
    return texts


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(sysconfig.get_path("stdlib")))
    parser.add_argument("--files-per-task", type=int, default=20, metavar="N")
    parser.add_argument("--check", action="store_true", help="compare with a plain loop")
    options = parser.parse_args(argv)
    if options.files_per_task < 1:
        parser.error("--files-per-task must be at least 1")
    if not (texts := read_texts(options.folder)):
        parser.error(f"found no .md, .py, .rst or .txt file in UTF-8 under {options.folder}")

    with mesh.init():
        start = time.perf_counter()
        words, tasks_by_node = word_stats(texts, options.files_per_task)
        seconds = time.perf_counter() - start
        hosts = {node["NodeID"]: node["NodeManagerHostname"] for node in mesh.nodes()}

    print(f"{words.total():,} words, {len(words):,} distinct, in {len(texts):,} files")
    for word, times in sorted(words.items(), key=lambda item: (-item[1], item[0]))[:10]:
        print(f"{times:>10,}  {word}")
    print(f"{tasks_by_node.total():,} tasks took {seconds:.2f} s:")
    for node, tasks in tasks_by_node.most_common():
        print(f"{tasks:>10,}  on node {node[:8]} ({hosts[node]})")

    if options.check:
        start = time.perf_counter()
        if words != count_words(texts, SKIPPED):
            sys.exit("A plain loop gives other counts.")
        print(f"A plain loop gives the same counts, in {time.perf_counter() - start:.2f} s.")


if __name__ == "__main__":
    main()
