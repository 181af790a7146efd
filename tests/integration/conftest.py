import pytest

from tests.integration.compare import watching_compiles
from tests.integration.models import MODELS


@pytest.fixture(params=MODELS)
def kind(request):
    return request.param


@pytest.fixture
def model(kind):
    return MODELS[kind]()


@pytest.fixture
def compiles():
    with watching_compiles() as seen:
        yield seen


@pytest.fixture
def must_fire(kind, compiles):
    """Fails the test unless every graph that it compiled had this kind of rewrite."""
    yield
    assert compiles and all(kind in kinds for kinds in compiles), compiles
