import pytest

from tests.support.kernels import resolve_kernels


@pytest.fixture
def kernels(request):
    """The `kernels` option of a test that is parametrized with `indirect=True`."""
    return resolve_kernels(request.param)
