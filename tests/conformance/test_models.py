"""The docs' table of models says what the tests show."""

from devcluster.setup.cache import CHECKOUT
from tests.conformance.models import models, rows


def test_the_table_is_the_one_that_the_cases_give():
    page = (CHECKOUT / "docs" / "resources.md").read_text()
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows())
    assert f"---|\n{table}\n" in page, "run `make generate`"


def test_each_row_names_a_test_that_exists_and_each_refusal_has_a_reason():
    for _, model in models():
        assert model.note if model.how == "refused" else model.test
        if model.test:
            path, *_, name = model.test.partition("[")[0].split("::")
            assert f"def {name}(" in (CHECKOUT / path).read_text(), model.test
