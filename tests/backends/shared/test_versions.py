import pytest

from enginebay.backends.shared.versions import describe_mismatch


@pytest.mark.parametrize(
    ("module", "words"),
    [("accelerate", "the package accelerate is missing"), ("transformers.gone", "does not work")],
)
def test_a_missing_package_is_told_from_another_release(module, words):
    error = ModuleNotFoundError(f"No module named {module!r}", name=module)
    assert words in describe_mismatch("transformers", error)
