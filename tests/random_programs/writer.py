"""Writes a random program line by line, for any length `n`, a float `s` and an integer `b`."""

import math
import re
from dataclasses import dataclass

import torch

from tests.random_programs import data

SCOPE = {"torch": torch, "F": torch.nn.functional, "einsum": torch.einsum, "inf": math.inf}
N = 17  # lines are written at this length; it is prime, so a size that it divides stands for a multiple of n
SCALARS, BOUNDS = (0.5, 2.0, 0.0, -1.5), (2, 5, 40, -3, 0)


@dataclass
class Program:
    source: str
    inputs: list  # each a shape and a maker
    constants: list  # the numbers in its source that a length may be compared with

    def function(self):
        scope = dict(SCOPE)
        exec(self.source, scope)
        return scope["program"]

    def tensors(self, length, draw):
        return [maker([at_length(size, length) for size in shape], draw) for shape, maker in self.inputs]

    @property
    def has_a_length(self):
        return any(N in shape for shape, _ in self.inputs)


def at_length(size, length):
    return size // N * length if size % N == 0 else size


class Writer:
    """Runs each line as it writes it, so that later lines know their shapes."""

    def __init__(self, random, is_fp64):
        self.random, self.pick, self.is_fp64 = random, random.choice, is_fp64
        self.scope = {**SCOPE, "s": SCALARS[0], "b": BOUNDS[0]}
        self.inputs, self.lines, self.values, self.outputs = {}, [], [], []
        self.draw = data.Draw("centred", torch.Generator().manual_seed(0))

    def size(self):
        return self.pick((2, 3, 4, 5, 1, 6))

    def length(self):
        return N if self.chance(0.4) else self.size()

    def shape(self, name):
        return list(self.scope[name].shape)

    def chance(self, probability):
        return self.random.random() < probability

    def given(self, maker, *shape):
        name = f"x{len(self.inputs)}"
        self.inputs[name], self.scope[name] = (shape, maker), maker(shape, self.draw)
        return name

    def operand(self, *shape, maker=data.values):
        """An earlier value of that shape or a new input, perhaps as a copy that may be written."""
        earlier = [name for name in self.values if self.shape(name) == list(shape)]
        if earlier and maker is data.values and self.chance(0.15):
            return self.pick(earlier)
        name = self.given(maker, *shape)
        return self.let(f"{name}.clone()", 0) if self.chance(0.3) else name

    def broadcast(self, name, maker=data.values):
        return self.operand(*(size if self.chance(0.5) else 1 for size in self.shape(name)), maker=maker)

    def run(self, line):
        exec(line, self.scope)
        self.lines.append(line)

    def let(self, expression, disturbance=0.1):
        name = f"v{len(self.values)}"
        self.run(f"{name} = {expression}")
        self.values.append(name)
        return self.disturbed(name) if self.chance(disturbance) else name

    def disturbed(self, x):
        """The same shape, after something that a rewrite must see through or stop at."""
        kind, other = self.random.randrange(4), self.pick(self.values)
        if kind == 0:
            self.outputs.append(self.pick([x, other]))
        elif kind == 1:
            write = self.pick(["{}.mul_(0.5)", "{}.add_(1)", "{}[..., :1] = 2", "{}[:1].neg_()", "{} /= 3"])
            target = self.pick([x, other])
            if (
                self.shape(target)
                and self.scope[target].is_floating_point()
                and 0 not in self.scope[target].stride()
            ):
                self.run(write.format(target))
        elif kind == 2 and self.chance(0.2):
            self.run(f"with torch.no_grad(): {x} = {x} * 2")
        else:
            spellings = ["{}.clone()", "{}.contiguous()", "-{}", "{} / 4", "{}.detach()", "{} * s"]
            spellings += ["{}.tanh()", "{0}.flatten().view({0}.shape)"]
            spellings += ["{}.double()", "{}.to(torch.complex128).real"] * self.is_fp64
            return self.let(self.pick(spellings).format(x), 0)
        return x

    def program(self, result):
        lines = [*self.lines, f"return {', '.join([result, *self.outputs])}"]
        constants = sorted({int(x) for x in re.findall(r"(?<![\w.])\d+(?![\w.])", "\n".join(lines))})
        for name, (shape, _) in self.inputs.items():
            if N in shape:
                lines = [f"n = {name}.shape[{shape.index(N)}]", *map(_for_any_length, lines)]
                break
        body = "".join(f"    {line}\n" for line in lines)
        source = f"def program(s, b, {', '.join(self.inputs)}):\n{body}"
        return Program(source, list(self.inputs.values()), [x for x in constants if 1 < x <= 40 and x % N])


def _for_any_length(line):
    def replaced(found):
        times, rest = divmod(int(found[0]), N)
        return found[0] if rest or not times else "n" if times == 1 else f"({times} * n)"

    return re.sub(r"(?<![\w.])\d+(?![\w.])", replaced, line)
