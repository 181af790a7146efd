import logging
import sys
import zlib

import numpy
import pytest
import torch

import fxfuse
from fxfuse.capture.remedies import GENERAL_REMEDY, in_plain_words

untraced = torch.compiler.disable(torch.sin)
weight = torch.ones(3, requires_grad=True)
BREAKS = [
    (lambda x: x * x.sum().item(), "as a number", "keep it in a tensor"),
    (lambda x: x[: x.argmax()], "as a number", "keep it in a tensor"),
    (lambda x: x * x.tolist()[0], "tolist()", "pass it in"),
    (lambda x: x if x.sum() > 0 else -x, "branches", "torch.where"),
    (lambda x: x[x > 0], "boolean index", "masked_fill"),
    (lambda x: x.unique(), "size of unique's result", "fixed size"),
    (lambda x: print(end=""), "prints", "is_compiling"),
    (lambda x: logging.root.debug("seen"), "logs", "is_compiling"),
    (lambda x: untraced(x), "torch.compiler.disable", "custom_op"),
    (lambda x: torch._dynamo.graph_break(), "graph_break()", "remove"),
    (lambda x: x * zlib.crc32(b""), "zlib.crc32", "custom_op"),
    (lambda x: numpy.polyfit(x.numpy(), x.numpy(), 1), "NumPy", "torch's ops"),
    (lambda x: (x * weight).sum().backward(), "gradients", "backward() outside"),
    (lambda x: x * sys.getrefcount(x), "getrefcount", "frees its own"),
]


@pytest.mark.filterwarnings("ignore:Dynamo")
@pytest.mark.parametrize(("function", "reason", "remedy"), BREAKS, ids=[x[1] for x in BREAKS])
def test_a_common_break_has_its_line_a_plain_reason_and_a_remedy(function, reason, remedy):
    found = fxfuse.explain(function, torch.arange(3.0)).graph_breaks[0]
    assert (found.file, found.line) == (__file__, function.__code__.co_firstlineno)
    assert reason in found.reason and "Dynamo" not in found.reason and remedy in found.hint


def test_an_unknown_break_keeps_its_first_sentence_whatever_its_hints_name():
    message = "Odd\n  Explanation: It is new (e.g. Foo). More follows.\n  Hint: use torch.compiler.disable"
    assert in_plain_words(message) == ("It is new (e.g. Foo).", GENERAL_REMEDY)
