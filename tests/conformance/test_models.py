"""The docs' table of models says what the tests show."""

from devcluster.setup.cache import CHECKOUT
from tests.conformance.models import PAGE, TABLE, models, page


def test_the_table_is_the_one_that_the_cases_give():
    assert TABLE.search(PAGE.read_text())
    assert PAGE.read_text() == page(), "run: python -m tests.conformance.models"


def test_each_row_names_a_test_that_exists_and_each_refusal_has_a_reason():
    for _, model in models():
        assert model.note if model.how == "refused" else model.test
        if model.test:
            path, *_, name = model.test.partition("[")[0].split("::")
            assert f"def {name}(" in (CHECKOUT / path).read_text(), model.test
