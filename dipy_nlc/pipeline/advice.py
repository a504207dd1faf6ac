"""The likely cause of a misfit, and what this scan's b-values allow to be tried."""

from dataclasses import dataclass

import numpy as np

from dipy_nlc.models.adc import ADC
from dipy_nlc.models.description import Parameter
from dipy_nlc.models.ivim import IVIM, PERFUSION_FADED
from dipy_nlc.models.ivim_kurtosis import GAUSSIAN_UP_TO, shows_kurtosis
from dipy_nlc.noise.result import NoiseEstimate
from dipy_nlc.pipeline.result import FitSettings
from dipy_nlc.scan.arrays import Floats


@dataclass(frozen=True)
class Misfit:
    """How a scan departs from its fit.

    Attributes
    ----------
    bvals : ndarray, shape (shells,)
        Rising, in s/mm².
    shares : ndarray, shape (shells,)
        The share of the signal by which much of the tissue lies above the fit.
    worst : int
        The shell that lies furthest beyond its limit.
    signals : ndarray, shape (shells,)
        The tissue's mean measured signal, without the floor.
    floor_share : float
        The floor over the mean magnitude of the last shell.
    """

    bvals: Floats
    shares: Floats
    worst: int
    signals: Floats
    floor_share: float


def likely_cause(misfit: Misfit, settings: FitSettings, noise: NoiseEstimate) -> str:
    """Return one of the causes that ``Verdict`` lists."""
    b, shares, model = misfit.bvals, misfit.shares, settings.signal_model
    has_blood = any(parameter.fraction for parameter in model.parameters)
    if len(b) < 3:  # no bend of the decay can show
        return "other"
    if b[1] < PERFUSION_FADED and shares[0] > abs(shares[-1]) / 2 and not has_blood:
        return "perfusion"
    if b[misfit.worst] < b[-1] / 2:
        return "other"
    # Whatever lifts the last shell, the fit answers by overshooting those before it.
    is_lifted = (shares[-1] or -shares[misfit.worst]) > 0
    is_near_floor = misfit.floor_share**2 > abs(shares[misfit.worst])
    if not is_lifted:
        return "floor too high" if is_near_floor and settings.loss != "mse" else "other"
    is_doubtful = _ignores_floor(settings, noise) or noise.source == "user"
    if not noise.floor_found or (is_near_floor and is_doubtful):
        return "floor left in"
    if shows_kurtosis(b) and "K" not in model.maps:
        return "kurtosis"
    return "perfusion" if b[0] < PERFUSION_FADED and not has_blood else "other"


def describe_misfit(
    cause: str, misfit: Misfit, settings: FitSettings, noise: NoiseEstimate
) -> str:
    """Say what the residuals show, its likely cause, and what to try."""
    model, size = settings.signal_model, misfit.shares[misfit.worst]
    opening = f"The {model.name} does not describe this scan"
    if model is ADC and cause in ("perfusion", "kurtosis"):
        # An ADC is apparent by definition, so a curved decay is no error.
        finding = f"{opening} at every b-value. {_adc_by_range(cause, misfit)}"
    else:
        finding = (
            f"{opening}, so its maps are probably biased: at b = "
            f"{misfit.bvals[misfit.worst]:.0f}, much of the tissue lies "
            f"{abs(size):.0%} or more {'above' if size > 0 else 'below'} the fit."
        )
    explanation, remedies = _advice(cause, misfit.bvals, settings, noise)
    options = ", or ".join(remedies)
    return f"{finding} The likely cause is {explanation}. You can {options}."


def describe_bound(parameter: Parameter, bound: float, share: float) -> str:
    """Say that most of the tissue lies at one of a parameter's bounds."""
    return (
        f"In {share:.0%} of the tissue, {parameter.label} lies at its bound of "
        f"{bound:g}, so the bound sets the maps more than the data do. Check the "
        "b-values and their unit (s/mm²), or widen --bounds."
    )


def _ignores_floor(settings: FitSettings, noise: NoiseEstimate) -> bool:
    has_coils = bool(np.mean(noise.base_n_coils) > 1.5)
    return settings.loss == "mse" or (settings.loss == "rician" and has_coils)


def _adc_by_range(cause: str, misfit: Misfit) -> str:
    """Say what the ADC is below and above the b-value at which the decay bends."""
    b, logs = misfit.bvals, np.log(misfit.signals)
    bend = PERFUSION_FADED if cause == "perfusion" else GAUSSIAN_UP_TO
    split = 1 + int(np.abs(b[1:-1] - bend).argmin())
    low, high = (
        -1000 * np.polyfit(b[part], logs[part], 1)[0]
        for part in (slice(split + 1), slice(split, None))
    )
    return (
        f"The tissue's ADC is {low:.2f} from b = {b[0]:.0f} to {b[split]:.0f}, and "
        f"{high:.2f} from there to {b[-1]:.0f} (in 0.001 mm²/s), so compare it only "
        "with ADCs from the same b-values."
    )


def _advice(
    cause: str, b: Floats, settings: FitSettings, noise: NoiseEstimate
) -> tuple[str, list[str]]:
    """Return the cause in words, and the remedies that these b-values allow."""
    model = settings.signal_model
    needed = len(model.maps)
    if cause == "perfusion":
        return "perfusion at the low b-values", _possible(
            ("fit IVIM (--model ivim)", len(b) >= len(IVIM.parameters)),
            (
                f"leave out b below {PERFUSION_FADED} (--b_range)",
                np.sum(b >= PERFUSION_FADED) >= needed,
            ),
        )
    if cause == "kurtosis":
        option = "--kurtosis yes" if model is IVIM else "--model kurtosis"
        return "kurtosis at the high b-values", _possible(
            (f"fit it ({option})", True),
            (
                f"leave out b above {GAUSSIAN_UP_TO} (--b_range)",
                np.sum(b <= GAUSSIAN_UP_TO) >= needed,
            ),
        )
    if cause == "other":
        explanation = (
            "another gain or motion in those volumes, a wrong b-value, or tissue that "
            "the model does not describe"
        )
        return explanation, _possible(
            ("check the residuals and the b-values", True),
            ("leave those volumes out (--exclude_volumes)", len(b) > needed),
        )
    direction = "higher" if cause == "floor left in" else "lower"
    is_ignored = _ignores_floor(settings, noise) and noise.source != "none"
    return f"a noise floor that is {direction} than the fit allowed for", _possible(
        ("use --loss nlc", is_ignored),
        ("check --sigma and --n_coils", noise.source == "user"),
        ("mark air or a void with --noise_mask", True),
        ("give the --noise of the scan before any processing", True),
    )


def _possible(*remedies: tuple[str, bool | np.bool_]) -> list[str]:
    return [remedy for remedy, is_possible in remedies if is_possible]
