"""A methods paragraph for a paper, with its references."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from dipy_nlc import __version__

_REFERENCES = {
    "dipy": "Garyfallidis E, Brett M, Amirbekian B, et al. Dipy, a library for the "
    "analysis of diffusion MRI data. Front Neuroinform 2014;8:8.",
    "ivim": "Le Bihan D, Breton E, Lallemand D, et al. Separation of diffusion and "
    "perfusion in intravoxel incoherent motion MR imaging. Radiology "
    "1988;168:497-505. doi:10.1148/radiology.168.2.3393671",
    "tensor": "Basser PJ, Mattiello J, Le Bihan D. Estimation of the effective "
    "self-diffusion tensor from the NMR spin echo. J Magn Reson B 1994;103:247-254. "
    "doi:10.1006/jmrb.1994.1037",
    "law": "Constantinides CD, Atalar E, McVeigh ER. Signal-to-noise measurements in "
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
_MODELS = {
    "ivim": "The intravoxel incoherent motion model {ivim}",
    "adc": "A mono-exponential decay",
    "dti": "A positive-definite diffusion tensor {tensor}",
}
_METHODS = {
    "mle": "voxel by voxel",
    "autoencoder": "with a self-supervised neural network {network}",
    "variational": "with a self-supervised neural network {network}, extended to give "
    "each voxel's posterior under a tissue prior learned from the data",
}
_LOSSES = {
    "nlc": "the non-central chi likelihood {law}",
    "rician": "the Rician likelihood",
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
_HIDDEN = " The scan did not show its noise floor, which probably remains in the maps."


class _Citations(dict[str, str]):
    """Numbers references in the order in which a format string asks for them."""

    def __missing__(self, key: str) -> str:
        self[key] = f"[{len(self) + 1}]"
        return self[key]


def describe_methods(record: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Return the paragraph for a fit's sidecar, and its references in order."""
    settings, noise, bvals = record["settings"], record["noise"], record["bvals"]
    method, loss = settings["fit_method"], settings["loss"]
    if noise["sigma"] is None:  # with no sigma, there is no likelihood and no prior
        method, loss = method.replace("variational", "mle"), "mse"
    objective = _LOSSES[loss]
    if loss != "mse" and not noise["has_floor"]:
        objective = "a Gaussian likelihood, as the data were real-valued"
    sentences = [
        f"{_MODELS[settings['model']]} was fitted to {len(bvals)} volumes with b = "
        f"{min(bvals):g} to {max(bvals):g} s/mm² {_METHODS[method]}, using {objective}."
    ]
    if "network" in record["inputs"] and method != "mle":
        sentences.append("The network had been trained beforehand, at these b-values.")
    if noise["sigma"] is not None:
        sentences.append(_describe_noise(record))
    sentences.append(
        f"The analysis used dipy_nlc {__version__}, a plugin for DIPY "
        f"{version('dipy')} {{dipy}}."
    )
    citations = _Citations()
    paragraph = " ".join(sentences).format_map(citations)
    return paragraph, [_REFERENCES[key] for key in citations]


def _describe_noise(record: Mapping[str, Any]) -> str:
    noise = record["noise"]
    evidence = [text for key, text in _EVIDENCE.items() if key in noise["source"]]
    origin = f"estimated from {' and '.join(evidence)}" if evidence else "given"
    median = "median " if noise["sigma_is_map"] else ""
    return (
        f"The noise level was {origin} ({median}sigma = {noise['sigma']:.3g}), with an "
        f"effective number of coils of {noise['n_coils']:.3g}."
    ) + ("" if noise["floor_found"] else _HIDDEN)
