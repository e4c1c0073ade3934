import pytest

from support.embedding import Embedded


@pytest.fixture
def embed(tmp_path, tmp_path_factory):
    return lambda program, request=None: Embedded(program, tmp_path, tmp_path_factory.getbasetemp(), request)
