"""The checks that constructors make of their arguments."""

import math
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch

from torchere import argument_checks as check
from torchere.errors import ConfigurationError


class Owner:
    pass


@pytest.mark.parametrize(
    ("function", "given", "expected"),
    [
        (check.whole_number, 1e3, 1000),
        (check.whole_number, np.int64(3), 3),
        (check.whole_number, torch.tensor(3), 3),
        (check.real_number, np.float32(0.5), 0.5),
        (check.real_number, math.inf, math.inf),
        (check.real_number, -2, -2),
        (check.flag, 1, True),
        (check.flag, np.False_, False),
        (check.flag, None, False),
        (check.path, Path("runs"), Path("runs")),
    ],
)
def test_ordinary_variants_become_plain_values(function, given, expected):
    result = function(Owner(), "size", given)
    assert result == expected and type(result) is type(expected)


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (check.whole_number, ["3", 2.5, -1, True, None, math.inf, math.nan, [3], torch.ones(2)]),
        (check.real_number, ["1e-3", math.nan, None, False, 1j]),
        (check.flag, ["no", "", 0.5, [True]]),
        (check.text, [3, None]),
        (check.path, [3, None, b"runs"]),
        (check.function, ["relu", None]),
    ],
)
def test_an_error_names_the_class_the_argument_the_value_and_the_fix(function, values):
    for value in values:
        with pytest.raises(ConfigurationError) as raised:
            function(Owner(), "size", value)
        assert str(raised.value).startswith(f"Owner(size={value!r}): give ")
    assert function(Owner(), "size", None, optional=True) is None


def test_an_error_gives_the_bounds_and_the_choices():
    with pytest.raises(ConfigurationError, match="give a number from 0 to 1"):
        check.real_number(Owner(), "decay", 1.5, 0, 1)
    with pytest.raises(ConfigurationError, match=r"^mode='maximum': choose from 'min', 'max'"):
        check.choice(None, "mode", "maximum", ("min", "max"))
    with pytest.raises(ConfigurationError, match=r"give a timedelta\. This is a class: call it"):
        check.instance(Owner(), "timeout", timedelta, timedelta, "a timedelta")
