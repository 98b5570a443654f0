import pytest

from nightloop.kernels import native


@pytest.fixture(scope="module", params=list(native.usable_builds()))
def every_build(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NIGHTLOOP_KERNELS", request.param)
        yield
