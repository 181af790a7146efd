import io
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from rich.console import Console

from fxfuse.ir.findings import Declined, Rewrite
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


def odd_report():
    steps = [step("x", 8, role="input"), step("exp", 64, "x", file=ODD_NAME)]
    return report_of(steps, steps, declined=[Declined("band", ODD_NAME, 1, "a reason")])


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


def test_bars_are_as_long_as_their_tensors_are_large():
    x = step("x", 1000, role="input")
    svg = draw_svg(report_of([x, step("outer", 8000, "x")], [x, step("fused", 2000, "x")]))
    rows = [g for g in ElementTree.fromstring(svg).iter(f"{SVG}g") if g.find(f"{SVG}circle") is not None]
    lengths = [
        (row.findtext(f"{SVG}title").split()[0], float(row.find(f"{SVG}rect").get("width"))) for row in rows
    ]
    assert lengths == [("x", 50), ("outer", 400), ("x", 50), ("fused", 100)]


def test_the_picture_of_a_large_model_fits_a_page_and_says_what_it_left_out():
    steps = [step(f"op{line}", 4 * line, line=line) for line in range(1, 2001)]
    svg = draw_svg(report_of(steps, steps))
    assert int(ElementTree.fromstring(svg).get("viewBox").split()[-1]) < 1200
    assert "op2000" in words_in(svg) and "and 1988 more tensors" in words_in(svg)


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
