"""The table of each labelled region's parameters."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import value_indices

from dipy_nlc.io.tables import write_table

COLUMNS = (
    *("subject", "region", "parameter", "unit", "voxels"),
    *("mean", "median", "spread", "share_flagged"),
    *("region_fit", "region_fit_std", "p10", "p90"),
)


def summarise_regions(
    fit: Any, pooled: Any, labels: NDArray[np.int32], names: Mapping[int, str]
) -> list[dict[str, Any]]:
    """Return one row for each region and parameter, over its voxels in the mask.

    The spread is the standard deviation between voxels. Flagged voxels count in
    the statistics, unless they could not be fitted at all. ``pooled`` is the result of
    ``fit_regions``, or None.
    """
    maps = {name: (getattr(fit, name), fit.flagged(name)) for name in fit.names}
    entries = {x: pooled[k] for k, x in enumerate(pooled.labels)} if pooled else {}
    rows = []
    for label, region in value_indices(labels, ignore_value=0).items():
        voxels = tuple(axis[fit.mask[region]] for axis in region)
        own = entries.get(label)
        for name, (image, flagged) in maps.items():
            values = image[voxels].astype(float)
            values = values[np.isfinite(values)]
            rows.append(
                {
                    "region": names.get(int(label), int(label)),
                    "parameter": name,
                    # Spreadsheets garble superscripts in UTF-8.
                    "unit": fit.units[name].replace("²", "^2"),
                    "voxels": values.size,
                    "mean": values.mean() if values.size else None,
                    "median": np.median(values) if values.size else None,
                    "spread": values.std(ddof=1) if values.size > 1 else None,
                    "share_flagged": flagged[voxels].mean() if voxels[0].size else None,
                    "region_fit": own and getattr(own, name),
                    "region_fit_std": own and own.std[name],
                    "p10": np.percentile(values, 10) if values.size else None,
                    "p90": np.percentile(values, 90) if values.size else None,
                }
            )
    return rows


def write_regions(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Write the regions of these subjects' sidecars as one table."""
    rows = (
        {"subject": record["subject"], **row}
        for record in records
        for row in record["regions"]
    )
    write_table(path, COLUMNS, rows)
