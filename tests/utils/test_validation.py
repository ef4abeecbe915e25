"""Annotation-based validation, and the wording of its error messages."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pytest

from moejax.errors import MoejaxError
from moejax.utils.validation import (
    Bounds,
    FiniteFloat,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    validate_fields,
    validate_mapping,
    validate_value,
)


@pytest.mark.parametrize(
    "annotation, value",
    [
        (PositiveInt, np.int64(3)),
        (PositiveInt, 2**70),
        (PositiveFloat, 3),
        (PositiveFloat, np.float32(0.5)),
        (PositiveInt | None, None),
        (bool, np.True_),
        (tuple[NonNegativeInt, ...], [0, np.int32(1)]),
        (Sequence[Any], [{}, None]),
        (dict, "an annotation that is not checked"),
    ],
)
def test_validate_value_accepts_matching_value(annotation, value):
    validate_value("option", value, annotation)


@pytest.mark.parametrize(
    "annotation, value, accepted",
    [
        (int, 1.0, "an integer"),
        (PositiveInt, 0, "an integer >= 1"),
        (PositiveInt, True, "an integer >= 1"),
        (PositiveInt | None, "2", "an integer >= 1 or None"),
        (Annotated[int, Bounds(ge=2, le=64)], 65, "an integer from 2 to 64"),
        (PositiveFloat, math.inf, "a number > 0"),
        (PositiveFloat, True, "a number > 0"),
        (PositiveFloat, 10**400, "a number > 0"),
        (NonNegativeFloat, math.nan, "a number >= 0"),
        (FiniteFloat, math.nan, "a finite number"),
        (Annotated[float, Bounds(gt=0, le=1)], 1.5, "a number > 0 and <= 1"),
        (bool, 1, "a boolean"),
        (Literal["a", "b"], "c", "'a' or 'b'"),
        (Sequence[str], "ab", "a list in which each item is a string"),
        (tuple[NonNegativeInt, ...], [-1], "a list in which each item is an integer >= 0"),
        (Sequence[Any] | None, {}, "a list or None"),
    ],
)
def test_validate_value_reports_name_value_and_accepted_values(annotation, value, accepted):
    with pytest.raises(MoejaxError) as error:
        validate_value("option", value, annotation)
    assert str(error.value) == f"option must be {accepted}, got {value!r:.80}"


def test_validate_fields_checks_inherited_fields():
    @dataclasses.dataclass
    class Base:
        layer_count: PositiveInt

    @dataclasses.dataclass
    class Derived(Base):
        extra: Any = None

    validate_fields(Derived(1, object()))
    with pytest.raises(MoejaxError, match=r"^config: layer_count must be an integer >= 1, got 0$"):
        validate_fields(Derived(0), prefix="config: ")


@pytest.mark.parametrize(
    "mapping, expected_message",
    [
        ([], "the rule must be an object, got []"),
        ({"bit": 4}, "the rule has the unknown key 'bit'; did you mean 'bits'?"),
        ({"x": 4}, "the rule has the unknown key 'x'; accepted: bits, name"),
        ({"bits": "4"}, "bits in the rule must be an integer >= 1, got '4'"),
        ({"name": None}, "the rule is missing the required keys: bits"),
    ],
)
def test_validate_mapping_rejects_invalid_object(mapping, expected_message):
    annotations = {"bits": PositiveInt, "name": str | None}
    with pytest.raises(MoejaxError) as error:
        validate_mapping("the rule", mapping, annotations, required=["bits"])
    assert str(error.value) == expected_message
