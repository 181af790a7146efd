import re
import runpy
from pathlib import Path

DEMO = Path(__file__).parents[2] / "examples/outer_product.py"


def test_the_demo_shows_the_rewrite_and_measures_both_ways(capsys):
    runpy.run_path(str(DEMO))["main"](residues=96)
    shown = capsys.readouterr().out
    assert "outer_linear" in shown
    errors = re.findall(r"^  (?:eager|fxfuse) .* (\d\.\de[-+]\d+) ", shown, re.MULTILINE)
    assert len(errors) == 2 and max(map(float, errors)) < 2e-2
