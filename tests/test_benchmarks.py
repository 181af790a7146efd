import json

import pytest
import torch

from benchmarks import attention, kernels, longest, streams, sweep
from benchmarks.__main__ import main
from benchmarks.case import EAGER, OURS, Setting, stock_ways
from benchmarks.report import END, START
from fxfuse.device.error import largest_error
from fxfuse.measure.step import Step
from fxfuse.options import KINDS

TINY = Setting("tiny", "cpu")


def test_code_written_by_hand_computes_what_its_workload_does():
    errors = {}
    for case in kernels.cases(TINY):
        subject = case.build("cpu")
        step = Step(subject.args, {}, [], case.training)
        for name, entrant in case.entrants.items():
            if name not in (*stock_ways(TINY, True), "opt_einsum_fx"):  # which is slow to import
                errors[case.key, name] = largest_error(step(entrant.make(subject)), step(subject.model))
    assert len(errors) >= 30 and max(errors.values()) < 1e-5, errors


def test_the_specialists_compute_what_their_streams_do():
    errors = {}
    for case in streams.cases(TINY):
        subject = case.build("cpu")
        step = Step(subject.args, {}, [], case.training)
        for name, entrant in case.entrants.items():
            if name != EAGER and not entrant.compiles:
                errors[case.key, name] = largest_error(step(entrant.make(subject)), step(subject.model))
    assert len(errors) >= 4 and max(errors.values()) < 1e-5, errors


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("name", attention.ROWS)
def test_flex_attention_by_hand_computes_what_its_workload_does(name):
    row = attention.ROWS[name]
    subject = row.builder(*row.tiny)
    step = Step(subject.args, {}, [], False)
    assert largest_error(step(row.flex), step(subject.model)) < 1e-5


@pytest.mark.parametrize("size", ["cpu", "gpu"])
def test_the_sweep_has_a_hundred_shapes_of_all_kinds(size):
    names = {case.name for case in sweep.cases(Setting(size, "cpu"))}
    assert len(names) >= 100
    with_own_suites = {"attention", "stream"}
    assert {kernels.ROWS[name.split(":")[0]].kind for name in names} == set(KINDS) - with_own_suites


@pytest.mark.parametrize(("limit", "found"), [(5000, 4608), (700, 640), (10, None)])
def test_the_search_for_the_longest_input(limit, found):
    assert longest.search(lambda length: length <= limit, 1024, 64) == found


@pytest.mark.slow
def test_run_resume_and_report(tmp_path, capsys):
    saved, page = tmp_path / "saved.json", tmp_path / "page.md"
    command = [
        "run",
        "kernels/matmul_chain/forward",
        "--size=tiny",
        "--device=cpu",
        "--without=torch.compile",
    ]
    command += ["--output", str(saved)]
    assert main([*command, "--lower=eager"]) == 0
    data = json.loads(saved.read_text())
    figures = data["cases"]["kernels/matmul_chain/forward"]["contenders"]
    assert list(figures) == ["eager", OURS, "right to left"] and data["machine"]["torch"] in torch.__version__
    assert figures["eager"]["peak_bytes"] >= 2 * 90 * 90 * 4 > figures["right to left"]["peak_bytes"]
    assert figures[OURS]["error"] < 1e-5 and figures[OURS]["seconds"] > 0

    assert main([*command, "--lower=eager"]) == 0 and json.loads(saved.read_text()) == data
    assert main(command) == 2 and "give another --output" in capsys.readouterr().err

    for name, seconds in zip(figures, (4e-3, 2e-3, 1e-3)):
        figures[name] |= {"seconds": seconds, "peak_bytes": int(1e3 * seconds) * 2**20}
    saved.write_text(json.dumps(data))
    page.write_text(f"before\n\n{START}\nstale\n{END}\nafter\n")
    assert main(["report", str(saved), "--output", str(page)]) == 0
    text = page.read_text()
    assert "| matmul_chain | 4.00 (4) | – | right to left: 1.00 (1) | 2.00 (2) | **0.500×** |" in text
    assert "mean is 2.00× forward" in text and "smaller than fxfuse: right to left on matmul_chain." in text
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text
    assert "matmul_chain" in page.with_suffix(".svg").read_text()


def test_an_unknown_name(capsys):
    assert main(["run", "no_such_case"]) == 2 and "no case matches 'no_such_case'" in capsys.readouterr().err
