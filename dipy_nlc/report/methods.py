"""A methods paragraph for a paper, with its references."""

from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any

from dipy_nlc import __version__
from dipy_nlc.models.description import FRACTION, Parameter, SignalModel

_REFERENCES = {
    "dipy": "Garyfallidis E, Brett M, Amirbekian B, et al. Dipy, a library for the "
    "analysis of diffusion MRI data. Front Neuroinform 2014;8:8.",
    "chi": "Constantinides CD, Atalar E, McVeigh ER. Signal-to-noise measurements in "
    "magnitude images from NMR phased arrays. Magn Reson Med 1997;38:852-857. "
    "doi:10.1002/mrm.1910380524",
    "network": "Parker, Alexander and Zhang. Proc ISMRM 2024, abstract 1766. "
    "doi:10.58530/2024/1766",
    "air": "St-Jean S, De Luca A, Tax CMW, Viergever MA, Leemans A. Automated "
    "characterization of noise distributions in diffusion MRI data. Med Image Anal "
    "2020:101758. doi:10.1016/j.media.2020.101758",
    "mppca": "Veraart J, Fieremans E, Novikov DS. Diffusion MRI noise mapping using "
    "random matrix theory. Magn Reson Med 2016;76:1582-1593. doi:10.1002/mrm.26059",
}
_METHODS = {
    "mle": "voxel by voxel",
    "loglinear": "voxel by voxel, by linear regression of the log signal",
    "segmented": "voxel by voxel in steps (D by weighted log-linear regression over "
    "b ≥ B_SPLIT s/mm², f from its intercept, then D* with both held)",
    "autoencoder": "with a self-supervised neural network {network}",
    "variational": "with a self-supervised neural network {network}, extended to give "
    "each voxel's posterior under a tissue prior learned from the data",
}
_LOSSES = {
    "nlc": "the non-central chi likelihood {chi}",
    "rician": "the Rician likelihood",
    "gaussian": "a Gaussian likelihood, as the data were real-valued",
    "mse": "a least-squares loss",
}
_EVIDENCE = {
    "noise scan": "a noise-only scan {air}",
    "noise mask": "a region marked as lying at the noise floor",
    "air": "the air in the images",
    "voids": "signal voids in the body",
    "plateaus": "tissue that had decayed to the noise floor",
    "tissue": "the scatter of the tissue signal {mppca}",
}
_HIDDEN = " The scan did not fully show its noise floor, which may remain in the maps."


class _Citations(dict[str, str]):
    """Numbers references in the order in which they are asked for."""

    def __missing__(self, key: str) -> str:
        self[key] = f"[{len(self) + 1}]"
        return self[key]


def describe_methods(
    model: SignalModel, record: Mapping[str, Any]
) -> tuple[str, list[str]]:
    """Return the paragraph for a fit's sidecar, and its references in order."""
    settings, bvals, citations = record["settings"], record["bvals"], _Citations()
    subject = f"{model.name} {citations['model']}" if model.citation else model.name
    method = _METHODS[settings["fit_method"]].replace(
        "B_SPLIT", f"{settings.get('b_split', 0):g}"
    )
    sentences = [
        f"The {subject} was fitted to {len(bvals)} volumes with b = {min(bvals):g} to "
        f"{max(bvals):g} s/mm² {method.format_map(citations)}, using "
        f"{_LOSSES[settings['loss']].format_map(citations)}."
    ]
    if record["motion"]:
        sentences.extend(_describe_motion(record["motion"]))
    if "network" in record["inputs"] and settings["fit_method"] != "mle":
        sentences.append("The network had been trained beforehand, at these b-values.")
    if settings["neighbours"]:
        sentences.append(
            "A second network learned a prior from each voxel's neighbours, which "
            "allowed for small lesions with a contrast of their own."
        )
    if settings["anisotropy"]:
        sentences.append(
            f"{model.main.label} could differ between directions, and its mean is "
            "reported."
        )
    if settings["bounds"]:
        limits = (_describe_limits(p, settings) for p in model.parameters)
        sentences.append(f"The parameters were {', '.join(limits)}.")
    if settings["robust"]:
        sentences.append(
            "Samples that scattered more than the noise were down-weighted."
        )
    if settings["loss"] != "mse":
        sentences.append(_describe_noise(record).format_map(citations))
    sentences.append(
        f"The analysis used dipy_nlc {__version__}, a plugin for DIPY "
        f"{version('dipy')} {citations['dipy']}."
    )
    references = _REFERENCES | {"model": model.citation}
    return " ".join(sentences), [references[key] for key in citations]


def _describe_motion(motion: Mapping[str, Any]) -> Iterator[str]:
    applied, reference = motion["applied"], motion["reference"]
    if not applied:
        yield "The scan showed no motion, loss of signal or drift to correct."
    if "in-plane" in applied:
        way = "within and across" if "through-plane" in applied else "within"
        place = "the mean position" if reference is None else f"volume {reference}"
        yield (
            f"Each slice of each volume was first aligned to {place}, non-rigidly and "
            f"{way} the slices (rms displacement {motion['rms_distance']:.2g} voxels)."
        )
    if "losses" in applied:
        yield (
            f"Signal that {motion['share_of_slices_with_losses']:.0%} of the slices "
            "had lost, as to pulsation, was restored, and those samples weighed less."
        )
    if "drift" in applied:
        yield f"A signal drift of {motion['drift']:+.1%} was removed."


def _describe_limits(parameter: Parameter, settings: Mapping[str, Any]) -> str:
    unit = "" if parameter.unit in ("", FRACTION) else f" {parameter.unit}"
    if parameter.name in settings["fixed"]:
        return f"{parameter.label} fixed at {settings['fixed'][parameter.name]:g}{unit}"
    if parameter.name == settings.get("ruled_out"):
        return f"{parameter.label} held at 0, as the data showed it to be"
    low, high = settings["bounds"][parameter.name]
    return f"{parameter.label} between {low:g} and {high:g}{unit}"


def _describe_noise(record: Mapping[str, Any]) -> str:
    noise, loss = record["noise"], record["settings"]["loss"]
    evidence = [text for key, text in _EVIDENCE.items() if key in noise["source"]]
    origin = f"estimated from {' and '.join(evidence)}" if evidence else "given"
    median = "median " if noise["sigma_is_map"] else ""
    coils = {
        "nlc": f", with an effective number of coils of {noise['n_coils']:.3g}",
        "rician": ", and one coil was assumed",
    }
    return (
        f"The noise level was {origin} ({median}sigma = {noise['sigma']:.3g})"
        f"{coils.get(loss, '')}."
    ) + ("" if noise["floor_found"] else _HIDDEN)
