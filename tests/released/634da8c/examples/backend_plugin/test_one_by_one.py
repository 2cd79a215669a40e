from modeling.testing import check_backend


def test_it_does_all_that_it_claims() -> None:
    check_backend("one_by_one").require()
