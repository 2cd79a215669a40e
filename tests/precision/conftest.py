import pytest


@pytest.fixture
def without_rounding(monkeypatch):
    """For tests of how weights are stored: activations stay exact, so that every logit can be compared closely."""
    monkeypatch.setattr("modeling.loading.plan.add_quantisers", lambda *_: None)
