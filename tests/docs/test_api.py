import inspect

import pytest

import wearout
from docs.generate_api import PAGE, reference


def test_the_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == reference(), "Run: python docs/generate_api.py"


@pytest.mark.parametrize(
    "name", [name for name in wearout.__all__ if inspect.isfunction(getattr(wearout, name))]
)
def test_a_public_function_describes_each_parameter(name):
    function = getattr(wearout, name)
    assert [key for key in inspect.signature(function).parameters if f"{key}: " not in function.__doc__] == []
