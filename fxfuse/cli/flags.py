"""The command line's grammar."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Collection
from importlib import metadata
from typing import Any, NoReturn

import torch

from fxfuse.cli import commands
from fxfuse.cli.inputs import parse_input, parse_model_dtype
from fxfuse.cli.models import FORMS, split_reference
from fxfuse.cli.output import check_spares, format_for, parse_output
from fxfuse.cli.pretrained import pretrained_source
from fxfuse.device.meters import default_device
from fxfuse.kernels.checks import parse_choice
from fxfuse.kernels.dispatch import KERNEL_CHOICES
from fxfuse.kernels.dtypes import TRITON_DTYPES
from fxfuse.options import KINDS, LOWERINGS, MODES, PREFERENCES
from fxfuse.passes.pipeline import PASS_NAMES
from fxfuse.planner.cards import parse_target


class UsageError(ValueError):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")

    def add_choice(self, flag: str, choices: Collection[str], help: str) -> None:
        parse = _checked(lambda text: parse_choice("it", text, choices))
        self.add_argument(flag, type=parse, choices=choices, help=help)


def parse_flags(argv: list[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="fxfuse", description="Shows and measures what fxfuse does to a model.")
    parser.add_argument("--version", action="version", version=f"fxfuse {metadata.version('fxfuse')}")
    subparsers = parser.add_subparsers(required=True, dest="command")

    def add_command(name: str, run: Callable[..., Any], formats: Collection[str], summary: str) -> _Parser:
        command = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(execute=run, formats=formats, status=0)
        _add_output_flags(command, formats)
        return command

    explain = add_command(
        "explain",
        commands.explain,
        commands.EXPLAIN_FORMATS,
        "report what would be rewritten and saved, with no activations allocated",
    )
    _add_model_flags(explain)
    _add_tracing_flags(explain)

    dump = add_command(
        "dump",
        commands.dump,
        commands.DUMP_FORMATS,
        "show the graphs before and after, with no activations allocated",
    )
    _add_model_flags(dump)
    dump.add_choice("--after", PASS_NAMES, "show the graph as this pass leaves it")
    dump.add_argument("--lifted", action="store_true", help="also show each step's formula, and each plan")
    _add_tracing_flags(dump)

    bench = add_command(
        "bench",
        commands.bench,
        commands.TABLE_FORMATS,
        "compare eager, torch.compile and fxfuse on time, memory and error",
    )
    _add_model_flags(bench)
    _add_timing_flags(bench)
    bench.add_choice("--lower", LOWERINGS, "what runs the rewritten graph (default: inductor)")
    bench.add_choice("--mode", MODES, "as for torch.compile")

    doctor = add_command(
        "doctor",
        commands.doctor,
        commands.TABLE_FORMATS,
        "check every kernel on this machine, and time it beside the PyTorch path",
    )
    _add_timing_flags(doctor)
    doctor.add_argument("--dtype", type=_checked(_parse_kernel_dtype), help="only fp16, bf16 or fp32")

    flags, extra = parser.parse_known_args(argv)
    command = subparsers.choices[flags.command]
    if extra and extra[0].startswith("-"):
        command.error(f"unknown flag {extra[0]}")
    if extra and "model" not in flags:
        command.error(f"{flags.command} takes no model, but was given {extra[0]!r}")
    if extra:
        command.error(
            f"{extra[0]!r} belongs to no flag: give the model as one word, "
            "repeat a flag for each value, and quote what has spaces"
        )
    try:
        if "model" in flags:
            source = pretrained_source(flags.model) or os.path.expanduser(split_reference(flags.model)[0])
            check_spares(flags.output, [source])
        flags.format = flags.format or format_for(flags.output, flags.formats)
        if getattr(flags, "lifted", False) and flags.format not in commands.TABLE_FORMATS:
            raise ValueError(f"--lifted needs the format text or json, not {flags.format}")
    except ValueError as error:
        command.error(str(error))
    return flags


def _add_output_flags(command: _Parser, formats: Collection[str]) -> None:
    add = command.add_argument
    command.add_choice("--format", formats, "default: by the output file's suffix, or text")
    add(
        "-o",
        "--output",
        type=_checked(parse_output),
        metavar="FILE",
        help="write here instead of to standard output",
    )
    add("--traceback", action="store_true", help="show torch's logs, and the traceback of an error")


def _add_tracing_flags(command: _Parser) -> None:
    command.add_argument(
        "--target",
        type=_checked(lambda text: parse_target("it", text)),
        metavar="DEVICE",
        help="the device to plan for, such as h100, a100, rtx4090, sm_90 or cpu (default: the model's)",
    )
    command.add_argument(
        "--run", action="store_true", help="use real tensors, to get past lines that read values"
    )


def _add_timing_flags(command: _Parser) -> None:
    command.add_argument(
        "--device",
        type=_checked(_parse_device),
        default=default_device(),
        help="cpu, cuda or cuda:N (default: %(default)s)",
    )
    command.add_argument(
        "--rounds", type=_checked(_parse_count), default=5, metavar="N", help="turns at timing (default: 5)"
    )


def _add_model_flags(command: _Parser) -> None:
    add = command.add_argument
    add(
        "model",
        metavar="MODEL",
        help=f"{FORMS}; `name` is a model, or a factory that may also return inputs",
    )
    add(
        "-i", "--input", type=_checked(parse_input), action="append", metavar="TYPE",
        help='one argument: "bf16[1,384,32]", "mask=bool[1,384]" or "use_cache=False"',
    )  # fmt: skip
    add(
        "--dtype",
        type=_checked(parse_model_dtype),
        help="cast the model, and a factory's inputs: fp16, bf16, fp32 or fp64",
    )
    add("--backward", action="store_true", help="a training step instead of inference")
    command.add_choice("--kernels", KERNEL_CHOICES, "which implementations of the ops to use (default: auto)")
    add("--force", action="store_true", help="apply every sound rewrite, whatever its cost")
    command.add_choice("--prefer", PREFERENCES, "whether to pay some time for much memory (default: memory)")
    add("--memory-budget", metavar="SIZE", help="most scratch for one rewrite, such as 256MiB")
    add("--memory-limit", metavar="SIZE", help="most memory for a whole call, such as 20GiB")
    add(
        "--disable",
        action="append",
        default=[],
        metavar="KINDS",
        help=f"leave out some of {', '.join(KINDS)}",
    )
    add(
        "--discard",
        action="append",
        default=[],
        metavar="OUTPUTS",
        help="outputs that will not be read, by name or position, such as logits",
    )
    add("--dynamic", action="store_const", const=True, help="trace with symbolic sizes")


def _checked(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse would replace the message of a ValueError with its own."""

    def checked(text: str) -> Any:
        try:
            return parse(text)
        except (ValueError, OSError) as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def _parse_count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise ValueError(f"it must be a whole number, 1 or more, not {text!r}")
    return int(text)


def _parse_kernel_dtype(text: str) -> torch.dtype:
    if (dtype := parse_model_dtype(text)) not in TRITON_DTYPES:
        raise ValueError(f"the kernels are for fp16, bf16 and fp32, not {text!r}")
    return dtype


def _parse_device(text: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    return torch.device(parse_choice("on this machine it", text, devices))
