"""Trained networks as safetensors files, which hold no code."""

import hashlib
import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialise

from dipy_nlc.estimators.autoencoder import Autoencoder

FORMAT_VERSION = 1
_KEY = "dipy_nlc"


def _checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    values = (tensors[name].numpy().tobytes() for name in sorted(tensors))
    return hashlib.sha256(b"".join(values)).hexdigest()


def save(
    path: str | PathLike[str],
    estimator: Autoencoder,
    history: NDArray[np.float32],
    description: Mapping[str, Any],
) -> None:
    """Write a network, with the ``description`` of what it was trained for."""
    tensors = estimator.state_dict() | {"history": torch.from_numpy(history)}
    header = {
        "format_version": FORMAT_VERSION,
        "trained_for": description,
        "sha256": _checksum(tensors),
    }
    path = Path(path)
    with TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        partial = Path(folder, path.name)
        partial.write_bytes(serialise(tensors, {_KEY: json.dumps(header)}))
        partial.replace(path)


def load(
    path: str | PathLike[str], estimator: Autoencoder, description: Mapping[str, Any]
) -> NDArray[np.float32]:
    """Fill an estimator from a file of the same description; return its history."""
    damaged = f"{path}: the file is damaged, or is no dipy_nlc network."
    try:
        with safe_open(path, framework="pt") as file:
            header = json.loads((file.metadata() or {})[_KEY])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if header["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"{path}: the network has format version {header['format_version']}, "
                f"and this release reads version {FORMAT_VERSION}. Upgrade dipy_nlc."
            )
        if header["sha256"] != _checksum(tensors):
            raise ValueError(damaged)
        for name, wanted in json.loads(json.dumps(description)).items():
            if header["trained_for"][name] != wanted:
                raise ValueError(f"{path}: the network was trained with other {name}.")
        history = tensors.pop("history").numpy()
        estimator.load_state_dict(tensors)
    except OSError as error:
        raise ValueError(f"{path}: the network cannot be read ({error}).") from error
    except (
        SafetensorError,
        json.JSONDecodeError,
        KeyError,
        TypeError,
        RuntimeError,
    ) as error:
        raise ValueError(damaged) from error
    return history
