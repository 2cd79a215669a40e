from modeling.testing import check_backend


def test_its_backend_meets_its_definition() -> None:
    check_backend("torch", only=["*short convolution*", "model: LFM2"]).require()
