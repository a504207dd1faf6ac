"""What a fit command is asked to do, and doing it for a single scan."""

from dataclasses import dataclass
from pathlib import Path

from dipy_nlc.io.outputs import check_outputs
from dipy_nlc.io.subjects import Subject
from dipy_nlc.workflows.base import logger, wants_progress
from dipy_nlc.workflows.fit_job import FitJob, is_finished, output_paths, run_fit
from dipy_nlc.workflows.fit_settings import FitSettings
from dipy_nlc.workflows.inputs import describe_files


@dataclass(frozen=True)
class FitPlan:
    """The settings of a fit, its outputs, and its use of networks.

    Attributes
    ----------
    settings : FitSettings
        The options that decide the results.
    out_dir : Path
        The output folder.
    names : dict of str to str
        Each subject's file names, from `output_names`.
    table : str or None
        The name of the regions' table, if there are labels.
    network, save_network : Path or None
        A network to use, and where to save the one that is used.
    separate_networks : bool
        Whether each subject of a study trains its own network.
    force, resume : bool
        Whether to overwrite earlier outputs, and to keep those that are up to date.
    """

    settings: FitSettings
    out_dir: Path
    names: dict[str, str]
    table: str | None = None
    network: Path | None = None
    save_network: Path | None = None
    separate_networks: bool = False
    force: bool = False
    resume: bool = False

    def __post_init__(self) -> None:
        if self.network or self.save_network:
            option = "--network" if self.network else "--save_network"
            if not self.settings.has_network:
                raise ValueError(f"{option} needs a network, and mle trains none.")
            if self.separate_networks:
                raise ValueError(f"{option} cannot go with --separate_networks.")
        if self.settings.label_names and not self.table:
            raise ValueError("--label_names needs --labels.")

    @property
    def overwrite(self) -> bool:
        """Whether existing outputs may be replaced."""
        return self.force or self.resume


def fit_one(subject: Subject, plan: FitPlan) -> dict[str, Path]:
    """Fit a single scan on all cores, and return its outputs' paths."""
    if subject.problem:
        raise ValueError(subject.problem)
    files = subject.files | ({"network": plan.network} if plan.network else {})
    names = plan.names | ({"out_table": plan.table} if plan.table else {})
    outputs = output_paths(plan.out_dir, names)
    if plan.save_network:
        outputs = {"out_network": plan.save_network, **outputs}
    check_outputs(outputs.values(), inputs=files.values(), force=plan.overwrite)
    checksums = describe_files(files)
    job = FitJob(
        subject.name, files, checksums, outputs, plan.settings, wants_progress()
    )
    if plan.resume and is_finished(job):
        logger.info("%s is up to date.", subject.name)
    else:
        for doubt in run_fit(job):
            logger.warning(doubt)
    return outputs
