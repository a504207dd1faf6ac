"""The two levels of the BIDS App: each participant's fits, and the group's table."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from dipy_nlc.io.outputs import check_outputs, locked, retire_outputs
from dipy_nlc.io.sidecars import read_sidecar
from dipy_nlc.io.subjects import Subject
from dipy_nlc.study.bids_outputs import bids_names, describe_derivative
from dipy_nlc.study.fit_job import is_finished
from dipy_nlc.study.fit_outputs import SIDECAR
from dipy_nlc.study.fits import Fits
from dipy_nlc.study.messages import logger
from dipy_nlc.study.regions import COLUMNS
from dipy_nlc.study.summaries import STUDY, write_summaries

_NUMBER = re.compile(r"-?(0|[1-9]\d{0,6})(\.\d+)?")
_NOT_FITTED = "it has no results; run the participant level, whose log says why."


@dataclass
class ParticipantFits(Fits):
    """Fits into a derivative dataset, beside which other participants' may run.

    Attributes
    ----------
    is_part : bool
        Whether some of the dataset's scans were not asked for.
    """

    is_part: bool = False

    def _summaries(self) -> dict[str, Path]:
        return {}

    def _noise_cache(self) -> Path:
        names = " ".join(subject.prefix for subject in self.runner.subjects)
        digest = hashlib.sha256(names.encode()).hexdigest()[:8]
        return self.runner.out_dir / f".noise-cache-{digest}"

    def _plan(self, subject: Subject) -> dict[str, str | Path]:
        return bids_names(super()._plan(subject))

    def _is_trained(self, network: Path) -> bool:
        # Those who are not fitted now rest on the network that is there.
        kept = self.is_part or not self.runner.force
        return super()._is_trained(network) or (kept and network.exists())

    def _check_dropped(self) -> None:
        """Allow any choice of participants, as the group level finds them all."""

    def _clear(self, summaries: Mapping[str, Path]) -> None:
        describe_derivative(self.runner.out_dir)

    def _train_network(self, path: Path, members: list[str], cache: Path) -> None:
        with locked(path.parent, path.stem, wait=True):
            if not self._is_trained(path):
                super()._train_network(path, members, cache)

    def _fit(self, cache: Path) -> None:
        runner = self.runner
        if runner.failed or not (
            runner.resume and all(map(is_finished, runner.jobs.values()))
        ):
            with locked(runner.out_dir, "group", wait=True):
                for note in retire_outputs(runner.out_dir / STUDY):
                    logger.warning(f"{note} Run the group level again.")
        super()._fit(cache)


def summarise_group(
    subjects: Sequence[Subject],
    participants: Mapping[str, Mapping[str, str]],
    paths: Mapping[str, Path],
    *,
    force: bool,
) -> None:
    """Write the table and index, the ``paths`` of `summary_paths`, of fitted scans."""
    folder = paths["out_sidecar"].parent
    sidecars = {x.name: folder / x.folder / (x.prefix + SIDECAR) for x in subjects}
    missing = {name: _NOT_FITTED for name, x in sidecars.items() if not x.exists()}
    records = {k: read_sidecar(x) for k, x in sidecars.items() if k not in missing}
    if not records:
        raise ValueError(
            f"{folder}: holds no results; run the participant level first."
        )
    settings = _common_settings(records)
    networks = defaultdict(list)
    for name, record in records.items():
        if "network" in record["inputs"]:
            networks[record["inputs"]["network"]["file"]].append(name)
    for name in missing:
        logger.warning("%s: %s", name, _NOT_FITTED)
    scans = {name: record["scan"]["entities"] for name, record in records.items()}
    if participants and (
        unlisted := {f"sub-{x['sub']}" for x in scans.values()} - participants.keys()
    ):
        logger.warning("participants.tsv lacks %s.", ", ".join(sorted(unlisted)))
    facts = {name: _facts(own, participants) for name, own in scans.items()}
    if any("regions" in record for record in records.values()):
        for name in (name for name, x in records.items() if "regions" not in x):
            logger.warning("%s was fitted without regions, so has no rows.", name)
    check_outputs(paths.values(), force=force, resumable=True)
    with locked(folder, "group"):
        about = {"settings": settings, "networks": networks}
        write_summaries(paths, [sidecars[x] for x in records], missing, about, facts)
    logger.info("The results are in %s.", folder.absolute())


def _common_settings(records: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Return the options of all the fits, as others' values are not comparable."""
    own = ("label_names", "exclude_volumes", "vector_length", "sigma", "n_coils")
    asked = {
        name: {key: x for key, x in record["requested"].items() if key not in own}
        for name, record in records.items()
    }
    first, settings = next(iter(asked.items()))
    for name, other in asked.items():
        if keys := [x for x in settings | other if settings.get(x) != other.get(x)]:
            raise ValueError(
                f"{first} and {name} were fitted with different {keys[0]}. Run the "
                "participant level for all, with one set of options and --resume."
            )
    return settings


def _facts(
    entities: Mapping[str, str], participants: Mapping[str, Mapping[str, str]]
) -> dict[str, Any]:
    """Return the cells that say whose scan it is, and which."""
    others = dict(entities)
    subject, session, run = (others.pop(key, "") for key in ("sub", "ses", "run"))
    facts: dict[str, Any] = {
        "subject": f"sub-{subject}",
        "session": session and f"ses-{session}",
        "run": int(run) if run.isdecimal() else run,
        **others,
    }
    taken = {*COLUMNS, *facts, "acq", "dir", "rec", "task", "echo", "part"}
    for column, text in participants.get(f"sub-{subject}", {}).items():
        name = f"participant_{column}" if column in taken else column
        facts[name] = Decimal(text) if _NUMBER.fullmatch(text) else text
    return facts
