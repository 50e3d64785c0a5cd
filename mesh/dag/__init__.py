"""Graphs of tasks and actor calls: build one with `.bind()`, and run it with `.execute()`.

>>> with InputNode() as text:
...     graph = count.bind(split.bind(text))
>>> mesh.get(graph.execute("to be or not to be"))
"""

from mesh.dag._calls import ClassMethodNode, ClassNode, FunctionNode, MultiOutputNode
from mesh.dag._compiled import CompiledDAG
from mesh.dag._node import DAGNode
from mesh.dag.input_node import DAGInputData, InputAttributeNode, InputNode

__all__ = [
    "ClassMethodNode",
    "ClassNode",
    "CompiledDAG",
    "DAGInputData",
    "DAGNode",
    "FunctionNode",
    "InputAttributeNode",
    "InputNode",
    "MultiOutputNode",
]
