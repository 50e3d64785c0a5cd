import os
import subprocess
import sys
from pathlib import Path

from jupyter_client import KernelManager

import mesh

EXAMPLE = Path(__file__).parents[2] / "examples" / "word_stats.py"
TEXT = "Whale ship whale\nthat CAFÉ, café and whale\n"


def run_example(*arguments, **environment):
    command = [sys.executable, EXAMPLE, *arguments]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=150
    )


def test_the_example_counts_files_however_they_were_saved(tmp_path):
    (tmp_path / "clean.txt").write_text(TEXT, encoding="utf-8")
    (tmp_path / "notepad.TXT").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "wide.txt").write_text(TEXT, encoding="utf-16")
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "other.py").write_text(TEXT, encoding="utf-8")
    result = run_example(tmp_path, "--check", "--files-per-task", "1")
    assert result.returncode == 0, result.stderr
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert lines[:4] == ["12 words, 3 distinct, in 2 files", "6 whale", "4 café", "2 ship"]
    assert lines[5].startswith("2 on node") and "the same counts" in lines[6]
    assert "wide.txt: 'utf-8' codec" in result.stderr and "Counting 2/2" in result.stderr


def test_the_example_runs_on_the_cluster_that_the_environment_names(cluster, tmp_path):
    cluster.add_node(num_cpus=0)
    cluster.add_node(num_cpus=1)
    cluster.wait_for_nodes()
    (tmp_path / "clean.txt").write_text(TEXT, encoding="utf-8")
    result = run_example(tmp_path, "--check", MESH_ADDRESS=cluster.address)
    assert result.returncode == 0, result.stderr
    mesh.init(cluster.address)
    (worker,) = (node["NodeID"] for node in mesh.nodes() if node["Resources"].get("CPU"))
    assert f"1  on node {worker[:8]}" in result.stdout


def test_the_example_refuses_a_folder_without_text(tmp_path):
    result = run_example(tmp_path / "missing")
    assert result.returncode == 2 and "missing" in result.stderr


def test_the_example_in_a_jupyter_kernel_with_a_function_redefined(tmp_path):
    kernel = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    kernel.start_kernel(env=os.environ | {"IPYTHONDIR": str(tmp_path)})
    client = kernel.client()

    def cell(code):
        messages = []
        reply = client.execute_interactive(code, timeout=120, output_hook=messages.append)
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        return [message["content"]["data"] for message in messages if "data" in message["content"]]

    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        cell(EXAMPLE.read_text().partition("if __name__")[0])
        count = f"word_stats([{TEXT!r}] * 3, 1)[0].most_common(1)"
        *bars, result = cell(count)
        assert result["text/plain"] == "[('whale', 9)]"
        assert '<progress value="1.0000">' in bars[-1]["text/html"]

        cell(
            "@mesh.remote\n"
            "def count(texts, skipped):\n"
            "    return count_words(texts, skipped | {'whale'}), 'anywhere'"
        )
        assert cell(count)[-1]["text/plain"] == "[('café', 6)]"

        bar = cell("mesh.progress([mesh.put(1)], '<b>');")[-1]
        assert bar["text/html"].startswith("&lt;b&gt;")
    finally:
        client.stop_channels()
        kernel.shutdown_kernel()
