"""`explain`, `dump`, `bench` and `doctor`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from rich.text import Text
from torch import Tensor, nn

from fxfuse.capture.snapshot import Snapshot
from fxfuse.capture.trace import trace
from fxfuse.cli.inputs import TensorType, make_inputs
from fxfuse.cli.models import Example, load_example, refuse_factory
from fxfuse.cli.output import tell
from fxfuse.cli.pretrained import build_pretrained, pretrained_source
from fxfuse.cli.pretrained_inputs import complete_inputs
from fxfuse.device.meters import describe_machine
from fxfuse.explain import report_of
from fxfuse.internals.fakes import tensors_in, tree_map_only
from fxfuse.measure.compare import compare, three_ways
from fxfuse.measure.doctor import diagnose
from fxfuse.measure.step import with_gradients
from fxfuse.options import OPTION_NAMES, parse_options
from fxfuse.records import Analysis
from fxfuse.render.data import analysis_json, as_json, report_fields
from fxfuse.render.diagnosis import diagnosis_text
from fxfuse.render.dot import draw_dot
from fxfuse.render.measurements import measurements_text, rewritten_text
from fxfuse.render.svg import draw_svg
from fxfuse.render.text import dump_text, graphs_code, report_text
from fxfuse.render.words import dtype_name, place
from fxfuse.units import counted

EXPLAIN_FORMATS: dict[str, Callable[[Analysis], Text | str]] = {
    "text": report_text,
    "json": lambda report: as_json(**report_fields(report)),
    "svg": draw_svg,
}
DUMP_FORMATS: dict[str, Callable[[Analysis], Text | str]] = {
    "text": dump_text,
    "code": graphs_code,
    "json": analysis_json,
    "dot": draw_dot,
    "svg": draw_svg,
}
TABLE_FORMATS = ("text", "json")


def explain(flags: Namespace) -> Text | str:
    return EXPLAIN_FORMATS[flags.format](_traced(flags))


def dump(flags: Namespace) -> Text | str:
    report = _traced(flags, flags.after, flags.lifted)
    if flags.lifted and flags.format == "text":
        return dump_text(report, with_plans=True)
    return DUMP_FORMATS[flags.format](report)


def _traced(flags: Namespace, last_pass: str | None = None, lifted: bool = False) -> Analysis:
    options, for_torch = parse_options(_options(flags))
    example = _prepare(flags, None, torch.device("cpu" if flags.run else "meta"))
    args, kwargs = example.args, example.kwargs
    if flags.backward and example.input_gradients:
        args, kwargs = with_gradients((args, kwargs))
    with torch.set_grad_enabled(flags.backward):
        report = trace(example.model, args, kwargs, options, for_torch, last_pass, refuse_factory, lifted)
    if stop := report.stopped_at:
        where = place(stop.file, stop.line)
        tell(f"stopped at {where}, which needs the values of a tensor; --run goes on with real tensors")
    return report


def bench(flags: Namespace) -> Text | str:
    options = _options(flags)
    parse_options(options)
    example = _prepare(flags, flags.device, flags.device)
    contenders = three_ways(example.model, **options)
    measurements = compare(
        contenders,
        example.args,
        example.kwargs,
        device=flags.device,
        backward=flags.backward,
        input_gradients=example.input_gradients,
        parameters=_parameters(example.model),
        rounds=flags.rounds,
        progress=tell,
        check_result=refuse_factory,
    )
    machine, report = describe_machine(flags.device), report_of(contenders["fxfuse"])
    if flags.format == "json":
        done = {name: getattr(report, name) for name in ("rewrites", "declined", "graph_breaks", "fallbacks")}
        return as_json(machine=machine, backward=flags.backward, measurements=measurements, **done)
    return measurements_text(measurements, machine) + "\n\n" + rewritten_text(report)


def doctor(flags: Namespace) -> Text | str:
    diagnosis = diagnose(flags.device, flags.dtype, flags.rounds, tell)
    flags.status = int(any(check.status == "failed" for check in diagnosis.kernels))
    machine = describe_machine(flags.device)
    if flags.format == "json":
        return as_json(machine=machine, **vars(diagnosis))
    return diagnosis_text(diagnosis, machine)


def _options(flags: Namespace) -> dict[str, Any]:
    given = {name: value for name, value in vars(flags).items() if name in OPTION_NAMES and value is not None}
    return given | {"disable": ",".join(flags.disable), "discard": ",".join(flags.discard)}


def _modules(model: Any) -> nn.Module:
    """The model, or the modules that a function or a method reaches."""
    if isinstance(model, nn.Module):
        return model
    with Snapshot(model) as reached:
        return nn.ModuleList(reached.modules)


def _parameters(model: Any) -> list[Tensor]:
    return list(_modules(model).parameters())


def _prepare(flags: Namespace, model_device: torch.device | None, input_device: torch.device) -> Example:
    """The model and its inputs, cast and moved as the flags ask."""
    torch.manual_seed(0)
    if (source := pretrained_source(flags.model)) is not None:
        return _prepare_pretrained(source, flags, input_device)
    example = load_example(flags.model, bool(flags.input))
    if flags.input:
        args, kwargs = make_inputs(flags.input, input_device)
        if example.is_exported:
            _check_like_exported(example, args, kwargs)
        example.args, example.kwargs = args, kwargs
    elif not example.args and not example.kwargs:
        raise ValueError(f'{flags.model} comes with no inputs: give each as --input "fp32[8,128]"')
    modules = _modules(example.model)
    tensors = tensors_in((example.args, example.kwargs, list(modules.parameters())))
    if input_device.type != "meta" and any(x.is_meta for x in tensors):
        raise ValueError(
            f"{flags.model} is on the meta device and cannot run: use explain or dump, without --run"
        )
    modules.to(model_device)
    if flags.dtype:
        modules.to(flags.dtype)
    if not flags.backward:
        with suppress(NotImplementedError):  # an exported program keeps the mode that it was exported in
            modules.eval()
    if flags.input:
        _check_dtypes(example)

    def converted(x: Tensor) -> Tensor:
        is_cast = flags.dtype and x.is_floating_point() and not flags.input
        return x.to(input_device, flags.dtype if is_cast else x.dtype)

    example.args, example.kwargs = tree_map_only(Tensor, converted, (example.args, example.kwargs))
    return example


def _prepare_pretrained(source: str | Path, flags: Namespace, device: torch.device) -> Example:
    model = build_pretrained(source, flags.dtype, device).train(flags.backward)
    inputs = complete_inputs(model, flags.input or (), flags.backward)
    example = Example(model, *make_inputs(inputs.items(), device), input_gradients=False)
    if device.type == "meta" and isinstance(labels := inputs.get("labels"), TensorType):
        example.kwargs["labels"] = labels.make(torch.device("cpu"))  # a model may check them before it starts
    _check_dtypes(example)
    typed = " ".join(f'--input "{name}={value}"' for name, value in inputs.items())
    tell(f"{type(model).__name__} in {dtype_name(model.dtype)}, with {typed}")
    return example


def _check_like_exported(example: Example, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    is_known = example.args or example.kwargs
    if is_known and (len(args), kwargs.keys()) != (len(example.args), example.kwargs.keys()):
        wanted = ", ".join(
            [counted(len(example.args), "positional input"), *(f"{x}=" for x in example.kwargs)]
        )
        raise ValueError(f"the program was exported with {wanted}: give the same, or leave out --input")


def _check_dtypes(example: Example) -> None:
    """Fake tensors let a linear layer mix dtypes, so a plan would be shown for a call that fails."""
    given, own = (
        list(dict.fromkeys(dtype_name(x.dtype) for x in tensors_in(tree) if x.is_floating_point()))
        for tree in ((example.args, example.kwargs), _parameters(example.model))
    )
    if given and own and not set(given) & set(own):
        raise ValueError(
            f"the inputs are {given[0]} but the model is {own[0]}: "
            f"cast the model with --dtype {given[0]}, or give {own[0]} inputs"
        )
