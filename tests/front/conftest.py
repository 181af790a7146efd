import pytest

import fxfuse.backend


@pytest.fixture
def compiled_graphs(monkeypatch):
    """For each graph that reaches the backend, the kinds of rewrite applied to it."""
    graphs = []
    run_passes = fxfuse.backend.run_passes

    def recording(*args):
        findings = run_passes(*args)
        graphs.append([rewrite.kind for rewrite in findings.rewrites])
        return findings

    monkeypatch.setattr(fxfuse.backend, "run_passes", recording)
    return graphs
