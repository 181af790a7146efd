import re
import runpy
from pathlib import Path

import pytest

DEMO = Path(__file__).parents[2] / "examples/language_model.py"


@pytest.mark.slow
def test_the_demo_shows_the_rewrite_and_measures_three_ways(capsys):
    runpy.run_path(str(DEMO))["main"](batch=1)
    shown = capsys.readouterr().out
    assert "stream" in shown
    errors = re.findall(r"^  (?:eager|torch.compile|fxfuse) .* (\d\.\de[-+]\d+) ", shown, re.MULTILINE)
    assert len(errors) == 3 and max(map(float, errors)) < 1e-4
