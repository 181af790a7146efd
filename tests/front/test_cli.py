import ast
import errno
import io
import json
import os
import sys
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from fxfuse.cli import main
from fxfuse.cli.inputs import TensorType, parse_input
from fxfuse.device import meters
from tests.front.models import Outer, outer_inputs

MODEL_FILE = """\
import torch
from tests.front.models import Outer, outer_inputs

print("loading")
instance = Outer()
number = 3

def build():
    return Outer(32, 128)

def with_inputs():
    return Outer(), outer_inputs()

def with_keywords():
    return Outer(), dict(zip("ab", outer_inputs()))

def branching(a, b):
    a = a.exp()
    if a.sum() > 0:
        return instance(a, b)

def product(a, b):
    return a.dot(b)

def broken():
    return {}["key"]

class Sized(Outer):
    def __init__(self, size): ...

def tokenized():
    return Outer(), __import__("collections").UserDict(zip("ab", outer_inputs()))

def method():
    return Outer().forward, outer_inputs()

def on_meta():
    with torch.device("meta"):
        return with_inputs()

def leaving():
    raise SystemExit("no checkpoint")

def starred(*inputs):
    return instance(*inputs)

def optional(a=None, b=None):
    return instance(a, b)

def starred_factory(*args, **kwargs):
    return Outer(*args, **kwargs)

def configured(config):
    return Outer()

def closing_over(config):
    weight = torch.randn(4, 4)
    return lambda x: x @ weight
"""
SMALL = ["--input", "fp32[5,6,4]"] * 2
HUGE = ["--input", "bf16[1,100000,128,32]"] * 2


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "my_model.py").write_text(MODEL_FILE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_model", None)


@pytest.fixture
def run(capsys):
    def succeed(*words):
        status = main(list(words))
        captured = capsys.readouterr()
        assert status == 0, captured.err
        return captured

    return succeed


def kinds(captured):
    return [rewrite["kind"] for rewrite in json.loads(captured.out)["rewrites"]]


def test_dump_shows_a_gpu_plan_at_a_size_that_would_not_fit(run):
    text = run("dump", "my_model.py:build", "--dtype", "bf16", "--target", "sm_90", *HUGE).out
    before, after = text.split("Graph 1, after")
    assert "18.6 TiB" in before and "einsum(" in before
    assert "outer_linear" in after and "models.py:" in after and "FLOP" in after


def test_explain_prints_the_report_that_ends_a_dump(run):
    words = "my_model.py:build", "--dtype", "bf16", *HUGE
    report, dump = (
        run("explain", *words, "--target", "H100").out,
        run("dump", *words, "--target", "sm_90").out,
    )
    assert "outer_linear" in report and "Graph 1" not in report and dump.endswith(report)
    fields = json.loads(run("explain", *words, "--format", "json").out)
    assert fields["rewrites"] and "graphs" not in fields


@pytest.mark.parametrize(
    "model",
    [
        ["my_model.py:instance", *SMALL],
        ["my_model:Outer", *SMALL],
        ["./my_model.py:with_inputs", "--dtype", "float64"],
        ["my_model.py:with_keywords", "--backward"],
        ["my_model.py::tokenized"],
        ["my_model.py:on_meta"],
        ["my_model.py:starred", *SMALL],
        ["my_model.py:optional", *SMALL],
        ["my_model.py:starred_factory", *SMALL],
        ["my_model.py:instance", "--input", "b=fp32[5,6,4]", "--input", "a=fp32[5,6,4]"],
    ],
)
def test_every_way_to_name_a_model(run, model):
    assert kinds(run("dump", *model, "--force", "--format", "json")) == ["outer_linear"]


def test_a_file_in_a_package_may_use_relative_imports(run):
    package = Path("my models", "my_package")
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("from .model import with_inputs")
    (package / "layers.py").write_text(MODEL_FILE, encoding="utf-8-sig")
    (package / "model.py").write_text("from .layers import with_inputs")
    assert kinds(run("dump", f"{package}/model.py:with_inputs", "--force", "--format", "json")) == [
        "outer_linear"
    ]


def test_dtype_casts_the_module_behind_a_function(run):
    assert "fp32" not in run("dump", "my_model.py:method", "--dtype", "fp64").out


def test_an_exported_program_brings_its_inputs_and_source_lines(run, capsys):
    torch.export.save(torch.export.export(Outer(), outer_inputs()), "model.pt2")
    (rewrite,) = json.loads(run("dump", "model.pt2", "--force", "--format", "json").out)["rewrites"]
    assert rewrite["kind"] == "outer_linear" and rewrite["file"].endswith("models.py")
    assert main(["dump", "model.pt2", *SMALL[:2]]) == 1
    assert "exported with 2 positional inputs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "is_valid"),
    [
        ("plan.json", lambda text: json.loads(text)["version"] == 1),
        ("plan.SVG", lambda text: ElementTree.fromstring(text).tag.endswith("svg")),
        ("plan.py", lambda text: len(ast.parse(text).body) == 2),
        ("plan.dot", lambda text: text.startswith("digraph")),
    ],
)
def test_the_output_file_chooses_the_format(run, name, is_valid):
    assert run("dump", "my_model.py:with_inputs", "--force", "-o", name).out == ""
    text = Path(name).read_text()
    assert is_valid(text) and "outer_linear" in text


def test_an_existing_file_is_replaced_whole_or_not_at_all(run, monkeypatch):
    plan, link = Path("plan.txt"), Path("link.txt")
    plan.write_text("old")
    plan.chmod(0o600)
    link.symlink_to(plan)
    run("dump", "my_model.py:with_inputs", "-o", "link.txt")
    written, names = plan.read_text(), os.listdir()
    assert "Graph 1" in written and link.is_symlink() and plan.stat().st_mode & 0o777 == 0o600

    def on_a_full_disk(path, *_, **__):
        path.write_bytes(b"")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", on_a_full_disk)
    assert main(["dump", "my_model.py:with_inputs", "-o", "plan.txt"]) == 1
    assert plan.read_text() == written and os.listdir() == names


def test_control_characters_in_a_path_do_not_reach_the_terminal(run):
    Path("odd\x1b[2J.py").write_text(MODEL_FILE)
    captured = run("dump", "odd\x1b[2J.py:branching", *SMALL)
    assert all("odd\\x1b[2J.py:19" in text and "\x1b" not in text for text in captured)


@pytest.mark.parametrize(("form", "shown"), [("text", r"gr\xf6\xdfe.py"), ("svg", "größe.py")])
def test_standard_output_need_not_be_utf_8(monkeypatch, form, shown):
    Path("größe.py").write_text(MODEL_FILE)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), encoding="ascii"))
    assert main(["dump", "größe.py:product", "-i", "fp32[2]", "-i", "fp32[2]", "--format", form]) == 0
    assert shown in written.getvalue().decode()


@pytest.mark.parametrize(("last_pass", "is_fused"), [("band", False), ("outer_linear", True)])
def test_after_shows_the_graph_as_one_pass_leaves_it(run, last_pass, is_fused):
    text = run("dump", "my_model.py:with_inputs", "--force", "--after", last_pass).out
    graph, report = text.split("Graph 1, ")[-1].split("fxfuse: ")
    assert ("outer_linear" in graph, "outer_linear" in report) == (is_fused, is_fused)


def test_lifted_shows_formulas_and_the_plan_and_changes_nothing_else(run):
    words = "dump", "my_model.py:with_inputs", "--force", "--target", "cpu"
    plain, lifted = run(*words).out, run(*words, "--lifted").out
    assert "= sum(" in lifted and "cost after" in lifted and "cost after" not in plain
    assert set(plain.splitlines()) < set(lifted.splitlines())
    graph = json.loads(run(*words, "--lifted", "--format", "json").out)["graphs"][0]
    assert any(step["lifted"] for step in graph["before"]["steps"])


def test_lifted_is_refused_with_a_format_that_cannot_show_it(capsys):
    assert main(["dump", "my_model.py:with_inputs", "--lifted", "--format", "svg"]) == 2
    assert "text or json" in capsys.readouterr().err


def test_dump_stops_at_a_line_that_needs_values_unless_it_may_run(run):
    words = "dump", "my_model.py:branching", *SMALL, "--force", "--format", "json"
    stopped = run(*words)
    assert "my_model.py:19" in stopped.err and "--run" in stopped.err
    assert len(json.loads(stopped.out)["graphs"]) == 1
    assert kinds(run(*words, "--run")) == ["outer_linear"]


@pytest.mark.parametrize(
    "typed", ["bf16[2,3]", " BFloat16 [ 2, 3, ] ", "torch.bfloat16(2, 3)", "bf16[2x3]", "'bf16[2,3]'"]
)
def test_an_input_as_people_type_it(typed):
    assert parse_input(typed) == (None, TensorType(torch.bfloat16, (2, 3)))


def test_plain_values_and_scalar_tensors_as_inputs():
    assert parse_input("use_cache = false") == ("use_cache", False)
    assert parse_input("scale=fp32[]") == ("scale", TensorType(torch.float32, ()))
    assert parse_input("mode=mean") == parse_input("mode='mean'") == ("mode", "mean")
    assert parse_input("0.5") == (None, 0.5)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["missing.py:build"], "no file 'missing.py'"),
        (["missing.pt2"], "no file 'missing.pt2'"),
        (["missing.module:build"], "No module named 'missing'"),
        (["my_model.py"], "file.py:name"),
        (["my_model.py:biuld"], "did you mean 'build'"),
        (["my_model.py:outer"], "did you mean 'Outer'"),
        (["my_model.py:Outer(4)"], "is a call"),
        (["my_model.py", "build"], "give the model as one word"),
        (["~no_such_user/model.py:build"], "no file '~no_such_user/model.py'"),
        (["utf16.py:build"], "UTF-8"),
        (["weights.pt2"], "not written by torch.export.save"),
        (["my_model.py:configured", *SMALL[:2]], "a factory must need no arguments"),
        (["my_model.py:closing_over", *SMALL[:2]], "a factory must need no arguments"),
        (["weights.pt2:model"], "file.pt2"),
        (["my_model.py:leaving"], "no checkpoint"),
        (["my_model.py:on_meta", "--run"], "meta device"),
        (["my_model.py:number"], "not int"),
        (["my_model.py:Sized"], "Sized needs arguments"),
        (["my_model.py:broken"], "my_model.py:26: KeyError: 'key'"),
        (["my_model.py:build"], "--input"),
        (["my_model.py:build", *HUGE], "--dtype bf16"),
        (["my_model.py:product", "-i", "fp32[2]", "-i", "fp16[2]"], "--dtype"),
        (["my_model.py:build", *SMALL], "[25, 16] X [1024, 128]"),
        (["my_model.py:build", *SMALL[:2]], "missing 1 required positional argument: 'b'"),
        (["my_model.py:build", "--input", "1,384"], 'like "bf16[1,384,32]"'),
        (["my_model.py:build", "--input", "fp32[2,-1]"], "'-1' in the shape"),
        (["my_model.py:build", "--input", "bf61[2]"], "unknown dtype 'bf61'"),
        (["my_model.py:build", "--input", "fp32[2] fp32[2]"], "its own --input"),
        (["my_model.py:build", "--input", "fp32[2,", "3]"], "in quotes"),
        (["my_model.py:build", "--input", f"fp32[{2**64}]"], "more elements than a tensor can"),
        (["my_model.py:build", "--dtype", "int8"], "floating point"),
        (["my_model.py:build", "--target", "tpu"], "cpu, sm_75, sm_80, sm_90"),
        (["my_model.py:with_inputs", "--memory-limit", "lots"], "memory_limit must be"),
        (["my_model.py:build", "--after", "nothing"], "outer_linear"),
        (["my_model.py:build", "--disable", "bands"], "not 'bands'"),
        (["my_model.py:build", "--colour"], "--colour"),
        (["my_model.py:build", "-o", "missing/plan.svg"], "no folder 'missing'"),
        (["my_model.py:build", "-o", "./my_model.py"], "overwrite the model"),
        (["my_model:with_inputs", "-o", "my_model.py"], "overwrite the model"),
        (["my_model.py:build", "-o", "plans/"], "names a folder"),
        (["my_model.py:build", "-o", "x" * 300], "too long"),
        (["my_model.py:build", "-o", "plan.png"], "cannot write a .png file"),
        (["my_model.py:with_inputs", "--force", "--memory-budget", "1B", "-o", "plan.txt"], "memory_budget"),
    ],
)
def test_a_mistake_gives_one_line_that_names_the_cause(capsys, words, cause):
    Path("utf16.py").write_text(MODEL_FILE, encoding="utf-16")
    torch.save({}, "weights.pt2")
    assert main(["dump", *words]) != 0
    captured = capsys.readouterr()
    (line,) = captured.err.removeprefix("loading\n").splitlines()
    assert line.startswith("fxfuse: error: ") and cause in line
    assert captured.out == "" and not Path("plan.txt").exists()
    assert Path("my_model.py").read_text() == MODEL_FILE


def test_bench_refuses_a_factory_that_needs_arguments(capsys):
    assert main(["bench", "my_model.py:configured", *SMALL[:2]]) == 1
    assert "a factory must need no arguments" in capsys.readouterr().err


@pytest.mark.parametrize("part", ["model.json", "weights_config.json", "model.pt"])
def test_a_damaged_program_is_named(capsys, part):
    torch.export.save(torch.export.export(Outer(), outer_inputs()), "good.pt2")
    with zipfile.ZipFile("good.pt2") as good, zipfile.ZipFile("bad.pt2", "w") as bad:
        for name in good.namelist():
            bad.writestr(name, b"{oops" if name.endswith(part) else good.read(name))
    assert main(["dump", "bad.pt2"]) == 1
    assert "'bad.pt2'" in capsys.readouterr().err


@pytest.mark.slow
def test_bench_measures_a_training_step_three_ways(run, monkeypatch):
    monkeypatch.setattr(meters, "SHORTEST_SAMPLE_SECONDS", 1e-9)
    captured = run(
        "bench", "my_model.py:with_inputs", "--force", "--backward", "--rounds", "2", "--format", "json"
    )
    result = json.loads(captured.out)
    assert result["version"] == 1 and result["machine"]["torch"]
    assert [each["name"] for each in result["measurements"]] == ["eager", "torch.compile", "fxfuse"]
    assert all(
        each["seconds"] > 0 and each["peak_bytes"] > 0 and each["error"] < 1e-5
        for each in result["measurements"]
    )
    assert "round 2 of 2" in captured.err
    assert kinds(captured) == ["outer_linear"]


@pytest.mark.parametrize(("force", "said"), [(["--force"], "outer_linear"), ([], "rewrote nothing")])
def test_bench_says_what_was_rewritten(run, monkeypatch, force, said):
    monkeypatch.setattr(meters, "SHORTEST_SAMPLE_SECONDS", 1e-9)
    monkeypatch.setattr(torch, "compile", lambda model: model)  # Inductor is slow
    assert said in run("bench", "my_model.py:with_inputs", "--lower", "eager", "--rounds", "1", *force).out


def test_an_unmet_limit_keeps_its_lines(capsys):
    assert main(["explain", "my_model.py:with_inputs", "--memory-limit", "1 b"]) == 1
    head, row, *_ = capsys.readouterr().err.split("error: ")[1].splitlines()
    assert head.startswith("memory_limit is 1 B, but the least") and "models.py:" in row
