"""The autoscaler's state in words, for `mesh status` and `mesh-autoscaler status`."""

from collections.abc import Mapping
from typing import Any

from mesh._cli import terminal

INSTANCES_SHOWN = 20  # Of those that are not simply running. `--json` lists them all.


def show(state: Mapping[str, Any]) -> None:
    if state["running"]:
        print("The autoscaler is running.")
    else:
        print(f"The autoscaler is not running. It was last heard {state['silent_s']:,} s ago.")
    changing = [each for each in state["instances"] if each["state"] != "running"]
    for rows in (state["groups"], changing[:INSTANCES_SHOWN], state["requested"]):
        if rows:
            print()
            terminal.show(list(rows), as_json=False)
    for problem in state["problems"]:
        print(f"\n{terminal.describe(problem)}")
