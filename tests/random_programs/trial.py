"""Makes a random program from a seed, and compares its rewritten form with eager over several calls."""

import contextlib
import math
import random
import re
from dataclasses import dataclass, replace

import torch

from fxfuse.errors import MemoryBudgetError
from tests.accuracy import rms_error
from tests.passes.harness import Rewritten, assert_close, free_inputs, run_once
from tests.random_programs import data
from tests.random_programs.patterns import PATTERNS, any_attention, plain, reduced_away
from tests.random_programs.steps import STEPS
from tests.random_programs.writer import BOUNDS, SCALARS, N, Writer

MOST_ELEMENTS, MOST_DIMS = 20_000, 6
REDRAWS, NUDGE = 48, 1e-12
ROUNDOFF = {"fp64": NUDGE, "fp32": 2**-23, "bf16 autocast": 2**-7}


class Raised(Exception):
    """The compiled program raised where eager did not."""


@dataclass(frozen=True)
class Call:
    length: int
    scalar: float
    bound: int


class Trial:
    def __init__(self, seed, inductor=False):
        self.seed, dice = seed, random.Random(seed)
        self.precision = dice.choice(list(ROUNDOFF))
        self.autocast = self.precision == "bf16 autocast"
        self.flavour = dice.choice(data.FLAVOURS)
        self.pattern = dice.choice(PATTERNS)
        self.program = _write(Writer(dice, self.precision == "fp64"), self.pattern)
        self.calls = _calls(dice, self.program)
        share = dice.choice([1, 1, 0.5, 0])
        self.trained = {2 + place for place in range(len(self.program.inputs)) if dice.random() < share}
        # A small share makes its sizes symbolic, which is slow. The others compile again for each call.
        self.options = {"dynamic": dice.choices([False, None, True], [14, 5, 1])[0]}
        self.options["streams"] = self.pattern is reduced_away or seed % 4 == 3
        self.options["attention"] = self.pattern is any_attention or seed % 3 == 2
        if seed % 8 == 0 and len({call.scalar for call in self.calls}) > 1:
            # Where sizes are symbolic too, torch guards a scalar itself.
            self.calls, self.options["dynamic"] = [replace(call, length=N) for call in self.calls], None
        if inductor:
            self.options["compiles"] = True
        else:
            self.options["lower"] = dice.choice(["inductor", "eager"])  # only the plans differ
        if self.pattern is plain and dice.random() < 0.15:
            self.options["memory_budget"] = 2000
        self.refills, self.has_compared_gradients = True, False
        self.function, self.generator = self.program.function(), torch.Generator().manual_seed(seed)

    def __repr__(self):
        shapes = [list(shape) for shape, _ in self.program.inputs]
        settings = f"{self.precision}, {self.flavour}, {self.options}, trained {sorted(self.trained)}"
        return f"# seed {self.seed}: {settings}\n# {shapes}\n{self.program.source}"

    def check(self):
        """Gives the kinds of rewrite that fired, or None if eager accepts none of the calls."""
        torch.compiler.reset()
        rewritten, is_valid = Rewritten(self.function, **self.options), False
        for call in self.calls:
            try:
                is_valid |= self._check(rewritten, call)
            except (AssertionError, Raised) as error:
                cause = error.__cause__ or error
                if isinstance(getattr(cause, "inner_exception", cause), MemoryBudgetError):
                    break
                if isinstance(error, AssertionError) or not self._fails_without_fxfuse(call):
                    raise AssertionError(f"{cause!r}\n# {call}, after {rewritten.kinds}\n{self}") from cause
                if not self.refills:
                    break
                self.refills = False
                return self.check()
        return set(rewritten.kinds) if is_valid else None

    def _inputs(self, call):
        tensors = self.program.tensors(call.length, data.Draw(self.flavour, self.generator, call.scalar))
        return [
            call.scalar,
            call.bound,
            *_in(torch.float64 if self.precision == "fp64" else torch.float32, tensors),
        ]

    def _run(self, function, inputs, refilled=()):
        return run_once(function, inputs, self.trained, autocast=self.autocast, refilled=refilled)

    def _refilled(self, inputs):
        """Inductor often saves a float that eager does not, whatever fxfuse does."""
        free = free_inputs(self.function, inputs, self.trained, self.autocast) if self.refills else []
        return [n for n in free if not (self.options.get("compiles") and inputs[n].is_floating_point())]

    def _check(self, rewritten, call):
        inputs = self._inputs(call)
        for trained in (self.trained, set()):  # it may write an input, or a value that it has saved
            self.trained = trained
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                refilled = self._refilled(inputs)
                run_once(self.function, [*inputs[:2], *_in(torch.float64, inputs[2:])], self.trained)
                want = self._run(self.function, inputs, refilled)
                break
        else:
            return False
        try:
            got = self._run(rewritten, inputs, refilled)
        except Exception as error:
            raise Raised from error
        # The strides of an einsum of three tensors are not those of its fake, and change with its sizes.
        fields = slice(int(bool(re.search(r"einsum\('\w*,\w*,", self.program.source))), None)
        mine, theirs = ([each[fields] for each in run.layout] for run in (got, want))
        assert mine == theirs, f"laid out as {mine}, not {theirs}"
        errors = self._errors(_comparable(got, want), inputs)
        self.has_compared_gradients |= any(name.startswith("gradient") for name in errors)
        if any(mine > 2 * theirs for mine, theirs in errors.values()):
            self._check_on_more_data(rewritten, call)
        return True

    def _errors(self, pairs, inputs):
        """Ours and eager's, against fp64. Eager's counts as at least one rounding.

        fp64 has nothing wider. There, eager's error is taken to be what moving the inputs by 1e-12 does.
        """
        wide = _in(torch.float64, inputs[2:])
        if self.precision == "fp64":
            draw = data.Draw("centred", self.generator)
            wide = [x * (1 + NUDGE * draw.normal(x.shape)) if x.is_floating_point() else x for x in wide]
        exact, errors = run_once(self.function, [*inputs[:2], *wide], self.trained).by_name(), {}
        largest = max((x.abs().max().item() for _, x in pairs.values() if x.numel()), default=0)
        for name, (mine, theirs) in pairs.items():
            if mine.numel() and exact[name].isfinite().all():
                own, eager = (rms_error(x, exact[name].double()) for x in (mine, theirs))
                # Where a softmax has one key, eager's gradient is exactly zero, and a fused one's is noise.
                noise = _one_rounding(theirs) if exact[name].any() else largest * ROUNDOFF[self.precision]
                if math.isfinite(eager):  # a result may hold its dtype's minimum
                    errors[name] = own, max(eager, noise)
        return errors

    def _check_on_more_data(self, rewritten, call):
        """The error of a small tensor is a matter of luck, so errors are pooled over many draws."""
        pooled = {}
        for _ in range(REDRAWS):
            inputs = self._inputs(call)
            pairs = _comparable(self._run(rewritten, inputs), self._run(self.function, inputs))
            for name, errors in self._errors(pairs, inputs).items():
                pooled.setdefault(name, []).append([x / (max(errors) or 1) for x in errors])
        for name, errors in pooled.items():
            mine, theirs = torch.tensor(errors).square().mean(0).sqrt()
            assert mine <= 2 * theirs or len(errors) < REDRAWS / 4, (
                f"{name} has {mine / theirs:.3g} times eager's error"
            )

    def _fails_without_fxfuse(self, call):
        """Dynamo and Inductor refuse some programs, and Inductor may save an input that eager does not."""
        torch.compiler.reset()
        backend = "inductor" if self.options.get("compiles") else "eager"
        compiled = torch.compile(self.function, backend=backend, dynamic=self.options["dynamic"])
        try:
            for each in self.calls[: self.calls.index(call) + 1]:
                self._check(compiled, each)
        except (AssertionError, Raised) as error:
            return isinstance(error, Raised)
        return False


def _in(dtype, tensors):
    return [x.to(dtype) if x.is_floating_point() else x for x in tensors]


def _one_rounding(x):
    """Its RMS error is a fifth of epsilon. Autocast rounds some fp32 gradients to bf16."""
    dtype = torch.bfloat16 if x.dtype == torch.float32 and torch.equal(x, x.bfloat16().float()) else x.dtype
    return rms_error(x, 0) * max(torch.finfo(dtype).eps / 5, NUDGE)


def _comparable(got, want):
    """Where eager's results are finite, ours must be. So must the gradients, if all of eager's are too."""
    mine, theirs, pairs = got.by_name(), want.by_name(), {}
    assert mine.keys() == theirs.keys(), f"only one has {mine.keys() ^ theirs.keys()}"
    for name in [name for name in theirs if "input" in name and not theirs[name].isfinite().all()]:
        assert_close(mine[name], theirs.pop(name))
    for kind in ("result", "gradient"):
        names = [name for name in theirs if name.startswith(kind)]
        if not all(theirs[name].isfinite().all() for name in names):
            break
        for name in names:
            assert mine[name].isfinite().all(), f"{name} is not finite"
            if theirs[name].is_floating_point():
                pairs[name] = mine[name], theirs[name]
            else:
                assert torch.equal(mine[name], theirs[name]), f"{name} differs"
    return pairs


def _write(w, pattern):
    x = pattern(w)
    for _ in range(w.random.randint(2, 7) if pattern is plain else w.pick([0, 0, 1, 2])):
        if 0 < w.scope[x].numel() < MOST_ELEMENTS and w.scope[x].ndim < MOST_DIMS:
            x = w.pick(STEPS)(w, x)
    return w.program(x)


def _calls(dice, program):
    """One length lies above every constant in the program, and one below all but the least."""
    lengths = [N] * 4
    if program.has_a_length:
        lengths = [
            N,
            max([N, *program.constants]) + 2,
            dice.choice(program.constants or [3]) + dice.choice([0, 1]),
            2,
        ]
    names = set(re.findall(r"\w+", program.source.partition(":")[2]))
    scalars = SCALARS if "s" in names else SCALARS[:1] * 4
    bounds = (*BOUNDS[:2], *dice.sample(BOUNDS[2:], 2)) if "b" in names else BOUNDS[:1] * 4
    return list(dict.fromkeys(map(Call, lengths, scalars, bounds)))
