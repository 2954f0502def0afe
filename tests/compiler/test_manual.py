from pathlib import Path

from scripts.document_operators import page
from tests.compiler.conformance import EXCEPTIONS

DOCS = Path(__file__).parents[2] / "docs"


def test_the_page_of_operators_is_current():
    remedy = "run: python scripts/document_operators.py > docs/operators.md"
    assert (DOCS / "operators.md").read_text() == page(), remedy


def test_each_case_that_cannot_pass_is_listed_with_its_reason():
    manual = (DOCS / "correctness.md").read_text()
    assert [reason for reason in EXCEPTIONS.values() if reason not in manual] == []
