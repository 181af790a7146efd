import io
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from rich.console import Console

from fxfuse.ir.findings import Declined, Rewrite
from fxfuse.ir.memory import Held, StepMemory
from fxfuse.records import GraphPair, Listing, Statement
from fxfuse.render.dot import draw_dot
from fxfuse.render.svg import draw_svg
from fxfuse.render.text import graphs_code, graphs_text
from fxfuse.report import Report

SVG = "{http://www.w3.org/2000/svg}"
ODD_NAME = '<b>"&amp;\\N[red]\x1b[2J.py'
ODD_NAME_AS_SHOWN = '<b>"&amp;\\N[red]\\x1b[2J.py'


def step(name, size, *inputs, role="temporary", file="model.py", line=1):
    return Statement(name, name, ", ".join(inputs), inputs, role, (size // 4,), "float32", size, file, line)


def report_of(before, after, **findings):
    graph = GraphPair(Listing(tuple(before), f"# {ODD_NAME}"), Listing(tuple(after), ""))
    return Report(graphs=[graph], **findings)


def memory(peak, file="model.py"):
    shape, why = (peak // 8,), "saved for the backward"
    row = Held("layers.*.mlp", file, 3, ("outer.py", 9), "exp", shape, "float32", peak // 2, why, 2)
    return StepMemory(peak, peak // 2, (0, peak // 2, peak, 0), 2, (row,))


def odd_report():
    steps = [step("x", 8, role="input"), step("exp", 64, "x", file=ODD_NAME)]
    memories = dict.fromkeys(("memory_before", "memory_after"), memory(64, ODD_NAME))
    return report_of(steps, steps, declined=[Declined("band", ODD_NAME, 1, "a reason")], **memories)


def words_in(svg):
    return "".join(ElementTree.fromstring(svg).itertext())


def test_the_same_rewrite_in_every_layer_is_told_once():
    rewrite = Rewrite(
        "band", "model.py", 7, "a band", "blocked", 2_000_000, 1500, 2**30, 2**20, ("for 64 rows",)
    )
    assert str(Report(rewrites=[rewrite] * 12)).splitlines() == [
        "fxfuse: 12 rewrites, 0 declined, 0 graphs, 0 graph breaks",
        "",
        "Rewrites",
        "  band  model.py:7  x12",
        "    a band",
        "    runs as      blocked",
        "    temporaries  1 GiB -> 1 MiB",
        "    arithmetic   2 MFLOP -> 1.5 kFLOP",
        "    note         for 64 rows",
    ]


def test_the_report_leads_with_the_peak_and_what_holds_it():
    assert str(Report(memory_before=memory(4096), memory_after=memory(1024))).splitlines()[1:9] == [
        "  peak memory             4 KiB -> 1 KiB",
        "  saved for the backward  2 KiB -> 512 B",
        "  estimated for the forward and the backward, beyond weights and inputs",
        "",
        "Alive at the peak",
        "     1 KiB  x2  exp  fp32[128]  saved for the backward",
        "            layers.*.mlp  model.py:3  from outer.py:9",
        "",
    ]


def test_the_picture_has_both_peaks_on_one_scale_with_their_tensors_labelled():
    svg = draw_svg(Report(memory_before=memory(4096), memory_after=memory(1024)))
    stacks = [x for x in ElementTree.fromstring(svg).iter(f"{SVG}rect") if x.get("x")]
    assert [float(x.get("height")) for x in stacks] == [220, 55]
    assert words_in(svg).count("layers.*.mlp model.py:3") == 4  # as a label and as its tooltip


def test_the_picture_of_a_large_model_stays_small_and_says_what_it_left_out():
    rows = tuple(replace(memory(8).at_peak[0], line=line) for line in range(2000))
    large = replace(memory(16000), live_bytes=(*range(16001),), at_peak=rows)
    svg = draw_svg(Report(memory_before=large, memory_after=large))
    assert len(svg) < 30_000 and "in 3988 more tensors" in words_in(svg)


def test_odd_names_stay_text_in_a_terminal():
    report, terminal = odd_report(), io.StringIO()
    Console(file=terminal, width=200).print(report)
    for text in (terminal.getvalue(), str(report), graphs_text(report).plain, graphs_code(report)):
        assert ODD_NAME_AS_SHOWN in text and "\x1b" not in text


def test_a_notebook_shows_the_report_and_the_picture_with_odd_names_as_text():
    page = ElementTree.fromstring(f"<div>{odd_report()._repr_html_()}</div>")
    assert [part.tag for part in page] == ["pre", f"{SVG}svg"]
    assert all(ODD_NAME_AS_SHOWN in "".join(part.itertext()) for part in page)


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_odd_names_as_text():
    drawn = subprocess.check_output(["dot", "-Tsvg"], input=draw_dot(odd_report()), text=True)
    assert ODD_NAME_AS_SHOWN in words_in(drawn)
