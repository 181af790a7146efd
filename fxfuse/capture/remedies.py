"""The common graph breaks in plain words, each with its remedy."""

from __future__ import annotations

import re
from typing import NamedTuple


class Cause(NamedTuple):
    pattern: str  # searched for in Dynamo's message; `reason` may quote its named groups
    reason: str
    remedy: str


_MOVE_OUT = "move it out of the optimised call"
_SKIP = "or skip it when torch.compiler.is_compiling()"
_NOT_ACROSS = "a break matters only between a large tensor and its last reader"
GENERAL_REMEDY = f"write this line with tensor ops, or {_MOVE_OUT}; {_NOT_ACROSS}"
_CUSTOM_OP = f"{_MOVE_OUT}, or wrap it in torch.library.custom_op"

NEEDS_REAL_INPUTS = "it needs the values of a tensor"
# The first that matches counts.
_CAUSES = (
    Cause(NEEDS_REAL_INPUTS, NEEDS_REAL_INPUTS, "give real inputs to see the rest"),
    Cause(
        r"Data-dependent (branching|assertion)|generic_jump|Could not guard on data-dependent",
        "Python branches on a tensor's value",
        "choose with torch.where or torch.cond, or pass the choice in as a Python bool; "
        "skip a mere check when torch.compiler.is_compiling()",
    ),
    Cause(
        r"Tensor\.tolist\(\)|\btolist\b",
        "tolist() reads a tensor's values into Python",
        "keep them in a tensor, or make the list before the call and pass it in",
    ),
    Cause(
        r"Data dependent operator.*aten\.(?P<name>equal|allclose)",
        "torch.{name} reads tensors' values into a Python bool",
        f"compare with tensor ops and choose with torch.where, {_SKIP}",
    ),
    Cause(
        r"Tensor\.item\(\)|_local_scalar_dense|Data dependent operator|[Dd]ynamic slicing"
        r"|operator `range` with argument types \[[^]]*Tensor",
        "Python needs a tensor's value as a number, as for item(), int(), a slice or a range",
        "keep it in a tensor, or compute the number before the call and pass it in",
    ),
    Cause(
        r"Dynamic shape operator.*aten\.repeat_interleave",
        "the size of repeat_interleave's result depends on a tensor's values",
        "give it output_size=",
    ),
    Cause(
        r"Dynamic shape operator.*aten\.(nonzero|index|masked_select)\b",
        "a boolean index, nonzero or the like gives a size that depends on a tensor's values",
        "keep the full size and mask with torch.where or masked_fill, or use torch.nonzero_static",
    ),
    Cause(
        r"Dynamic shape operator.*?aten\._?(?P<name>[a-z_]+)",
        "the size of {name}'s result depends on a tensor's values",
        "compute it before the call and pass it in, or use a result of fixed size, as scatter_add gives",
    ),
    Cause(
        r"operator `print`|logging\.Logger|LoggingLogger|_warnings\.warn`",
        "it prints, logs or warns",
        f"remove it, {_SKIP}",
    ),
    Cause(
        r"torch\.compiler\.disable",
        "it calls a function under torch.compiler.disable",
        "remove the decorator, or wrap the function in torch.library.custom_op",
    ),
    Cause(r"graph_break\(\)", "it calls graph_break()", f"remove the call; {_NOT_ACROSS}"),
    Cause(
        r"Tensor\.backward\(\)|torch\.autograd\.(grad|backward)|requires_grad_\(\)",
        "it takes gradients inside the call",
        "return the loss and call backward() outside, or use torch.func.grad",
    ),
    Cause(
        r"sys\.getrefcount",
        "sys.getrefcount cannot be traced",
        "skip it when torch.compiler.is_compiling(): a compiled graph frees its own dead tensors",
    ),
    Cause(
        r"numpy function|ndarray|torch\._numpy|Tensor\.numpy",
        "it uses a part of NumPy that cannot be traced",
        f"write it with torch's ops, or {_MOVE_OUT}",
    ),
    Cause(
        r"manual_seed|[gs]et_rng_state|fork_rng|torch\._C\.Generator|Variable\(Generator\)",
        "it seeds or switches the random generator",
        "seed before the call, and draw from the default generator",
    ),
    Cause(r"RNN, GRU,? or LSTM", "torch's recurrent layers cannot be traced", f"leave it: {_NOT_ACROSS}"),
    Cause(
        r"sparse Tensor", "sparse tensors cannot be traced", "use a dense tensor, or indices and index_add"
    ),
    Cause(r"copy\.deepcopy", "it makes a deep copy", "copy each tensor with clone()"),
    Cause(
        r"Unsupported context manager.*?enter a `(?P<name>[^`]+)`",
        "a `with` block on a {name} cannot be traced",
        "put the `with` around the optimised call",
    ),
    Cause(
        r"trace (the (Python )?builtin|builtin operator) `(?P<name>[^`]+?)\.?`",
        "it calls {name}, which is built in or written in C, and cannot be traced",
        _CUSTOM_OP,
    ),
    Cause(
        r"marked that the function `(?P<name>[^`]+)`",
        "it calls {name}, which torch.compile does not trace",
        _CUSTOM_OP,
    ),
)
_EXPLANATION = re.compile(r"Explanation: (\S.*)")
_HINTS = re.compile(r"^\s*Hint:.*|\n\s*from user code:(?s:.*)|^\s*# File .*", re.MULTILINE)


def in_plain_words(message: str) -> tuple[str, str]:
    """The reason for a break, and its remedy. One that is not known keeps Dynamo's first sentence."""
    facts = _HINTS.sub("", message)  # Dynamo's hints name other causes
    for cause in _CAUSES:
        if found := re.search(cause.pattern, facts, re.DOTALL):
            return cause.reason.format(**found.groupdict()), cause.remedy
    explanation = _EXPLANATION.search(message)
    text = explanation[1] if explanation else message.strip().partition("\n")[0]
    return re.split(r"(?<!\be\.g\.)(?<=\.)\s+(?=[A-Z])", text.strip())[0], GENERAL_REMEDY
