"""Describes a graph break, and recognises the one that `segment_mul` avoids."""

from __future__ import annotations

import ast
import linecache
import re
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from traceback import FrameSummary, format_list
from typing import Any

from torch.fx import Graph

from fxfuse.capture.remedies import in_plain_words
from fxfuse.passes.source import source_of
from fxfuse.records import FixedSize, GraphBreak

SEGMENT_HINT = (
    "if this loop scales each segment of a packed tensor, "
    "fxfuse.ops.segment_mul(packed, weights, lengths=lengths) does it in one graph (segment_mul_ in place)"
)
_READS_VALUES = re.compile(r"item|tolist|data.dependent|slicing|scalar", re.IGNORECASE)
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp)
_CUTS = {"narrow", "split", "tensor_split", "split_with_sizes"}
_SCALES = {"mul", "mul_", "div", "div_"}


def users_line(stack: Sequence[FrameSummary]) -> tuple[str | None, int | None]:
    """The line that a node made under this stack would be traced to."""
    node = Graph().placeholder("here")
    node.stack_trace = "".join(format_list(list(stack)))
    return source_of(node)


def describe_break(stack: Sequence[FrameSummary], message: str) -> GraphBreak:
    file, line = users_line([frame for frame in stack if not _is_pythons_own(frame.filename)])
    title = message.strip().partition("\n")[0]
    reason, remedy = in_plain_words(message)
    is_segment_loop = file and line and _READS_VALUES.search(title) and _scales_slices(file, line)
    return GraphBreak(file, line, reason, SEGMENT_HINT if is_segment_loop else remedy)


def add_once(found: list[Any], item: GraphBreak | FixedSize) -> None:
    """Dynamo meets a break once for each frame around it."""
    if not any((known.file, known.line) == (item.file, item.line) for known in found):
        found.append(item)


def _is_pythons_own(file: str) -> bool:
    """A break within `logging` or `copy` belongs to the line that called it."""
    path = Path(file)
    return path.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in path.parts


def _scales_slices(file: str, line: int) -> bool:
    """Whether the function around this line cuts a tensor up and multiplies or divides in a loop."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # a notebook cell with magics
        return False
    functions = (node for node in ast.walk(tree) if isinstance(node, (ast.FunctionDef, ast.Lambda)))
    around = [node for node in functions if node.lineno <= line <= (node.end_lineno or line)]
    nodes = list(ast.walk(around[-1])) if around else []
    loops = (node for node in nodes if isinstance(node, _LOOPS))
    return any(map(_cuts, nodes)) and any(_scales(node) for loop in loops for node in ast.walk(loop))


def _cuts(node: ast.AST) -> bool:
    if isinstance(node, ast.Slice):
        return node.lower is not None and node.upper is not None
    return isinstance(node, ast.Attribute) and node.attr in _CUTS


def _scales(node: ast.AST) -> bool:
    return isinstance(node, (ast.Mult, ast.Div)) or (isinstance(node, ast.Attribute) and node.attr in _SCALES)
