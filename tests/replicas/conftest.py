import pytest


@pytest.fixture(scope="module", autouse=True)
def private_ray():
    """No cluster of the user's is joined, and Ray keeps its token out of their home folder."""
    pytest.importorskip("ray")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("RAY_AUTH_TOKEN", "only-for-tests")
        yield
