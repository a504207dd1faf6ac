"""A user's bounds and fixed values, checked against a model's description."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from numbers import Real

from dipy_nlc.models.description import Parameter, SignalModel

Bounds = dict[str, tuple[float, float]]

_GAP = 0.99  # between the upper bounds of ordered parameters


def _parameter(model: SignalModel, name: str, subject: str) -> Parameter:
    known = {parameter.name: parameter for parameter in model.parameters}
    if name not in known:
        raise ValueError(
            f"{subject} can be set for {', '.join(known)}, but not {name!r}."
        )
    return known[name]


def complete_bounds(model: SignalModel, given: Mapping[str, Sequence[float]]) -> Bounds:
    """Check some parameters' bounds, and add the defaults of the others."""
    bounds = {p.name: p.checked(p.bounds) for p in model.parameters}
    for name, pair in given.items():
        bounds[name] = _parameter(model, name, "Bounds").checked(pair)
    return bounds


def check_fixed(model: SignalModel, given: Mapping[str, float]) -> dict[str, float]:
    """Return the values to hold, if their parameters could have them."""
    for name, value in given.items():
        parameter = _parameter(model, name, "Fixed values")
        try:
            if not isinstance(value, Real):
                raise ValueError
            low, high = parameter.bounds
            parameter.checked((value, high) if value < high else (low, value))
        except ValueError:
            raise ValueError(
                f"{name} cannot be fixed at {value!r}. Give one number that it could "
                "have, with diffusivities in mm²/s."
            ) from None
    if len(given) == len(model.parameters):
        raise ValueError("With every parameter fixed, there is nothing to fit.")
    return {name: float(value) for name, value in given.items()}


def feasible_bounds(
    model: SignalModel, bounds: Bounds, fixed: Mapping[str, float]
) -> Bounds:
    """Lower the upper bounds to leave room for the order and the sum of fractions."""
    bounds = bounds | {name: (value, value) for name, value in fixed.items()}
    for faster, slower in pairwise(reversed(model.ordered)):
        low, high = bounds[slower]
        bounds[slower] = low, min(high, _GAP * bounds[faster][1])
    spare = 1 - sum(bounds[name][0] for name in model.fractions)
    for name in model.fractions:
        low, high = bounds[name]
        bounds[name] = low, min(high, low + spare)
    for name, (low, high) in bounds.items():
        if high < low or (high == low and name not in fixed):
            rule = "the fractions add up to 1 at most"
            rule = " < ".join(model.ordered) if name in model.ordered else rule
            raise ValueError(
                f"The bounds and fixed values leave no room for {name}, as {rule}."
            )
    return bounds
