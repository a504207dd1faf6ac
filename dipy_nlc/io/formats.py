"""How to convert the image formats that are not read."""

import shlex
from pathlib import Path

from dipy_nlc.io.paths import PathLike

_MRTRIX = "mrconvert {source} {image}, adding -export_grad_fsl {bvec} {bval} for a scan"
_NRRD = (
    "DWIConvert --conversionMode NrrdToFSL --inputVolume {source} --outputVolume "
    "{image} --outputBValues {bval} --outputBVectors {bvec} for a scan, or "
    "c3d {source} -o {image} for a mask or region"
)
_COMMANDS = {
    **dict.fromkeys((".mif", ".mif.gz", ".mih"), _MRTRIX),
    **dict.fromkeys((".nrrd", ".nhdr"), _NRRD),
    **dict.fromkeys((".mgz", ".mgh", ".mnc"), "nib-convert {source} {image}"),
    **dict.fromkeys((".mha", ".mhd"), "c3d {source} -o {image}"),
    **dict.fromkeys((".par", ".rec"), "dcm2niix -z y {source}"),
}


def is_image_name(path: PathLike) -> bool:
    """Return whether a file is named as an image, readable or not."""
    return str(path).lower().endswith((".nii", ".nii.gz", ".img", ".hdr", *_COMMANDS))


def conversion_advice(path: Path) -> str | None:
    """Return how to get a readable image from a file of a known other format."""
    for suffix, command in _COMMANDS.items():
        if path.name.lower().endswith(suffix):
            stem = str(path)[: -len(suffix)]
            names = {
                "source": str(path),
                "image": f"{stem}.nii.gz",
                "bval": f"{stem}.bval",
                "bvec": f"{stem}.bvec",
            }
            quoted = {key: shlex.quote(name) for key, name in names.items()}
            return f"Convert it with: {command.format_map(quoted)}"
    return None


def is_dicom_file(path: Path) -> bool:
    """Return whether a path names a file with DICOM's signature."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(132)[128:] == b"DICM"
