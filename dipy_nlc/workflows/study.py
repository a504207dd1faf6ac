"""Fit many subjects: plan, train, fit, then write the table and the index."""

import shutil
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from dipy_nlc.io.outputs import (
    check_outputs,
    relative_name,
    retire_outputs,
    whole_outputs,
)
from dipy_nlc.io.sidecars import read_sidecar, write_sidecar
from dipy_nlc.io.subjects import Subject
from dipy_nlc.report.index import write_index
from dipy_nlc.workflows import study_network as networks
from dipy_nlc.workflows.base import (
    USER_ERRORS,
    collected_warnings,
    logger,
    one_line,
    raise_for_failures,
)
from dipy_nlc.workflows.fit_files import SIDECAR
from dipy_nlc.workflows.fit_job import (
    FitJob,
    check_protocol,
    is_finished,
    output_paths,
    run_fit,
)
from dipy_nlc.workflows.fit_plan import FitPlan
from dipy_nlc.workflows.inputs import all_files, describe_files
from dipy_nlc.workflows.protocol import Protocol
from dipy_nlc.workflows.regions import write_regions
from dipy_nlc.workflows.workers import Runner


class Study:
    """The subjects of one command, and how far each has come.

    Creating it checks all that can be checked without reading a voxel.

    Parameters
    ----------
    subjects : sequence of Subject
        From `dipy_nlc.io.subjects.find_subjects`.
    plan : FitPlan
        What to do with them.

    Attributes
    ----------
    summaries : dict of str to Path
        The study's own outputs: its table, its index and study.json.
    """

    def __init__(self, subjects: Sequence[Subject], plan: FitPlan) -> None:
        self._plan, self._settings = plan, plan.settings
        # Workers on a cluster have another working directory.
        self._folder = plan.out_dir.absolute()
        self._given_network = plan.network.absolute() if plan.network else None
        self._noise_folder = self._folder / ".noise-cache"
        self._inputs = all_files(subjects) | ({plan.network} if plan.network else set())
        self._outputs = {
            subject.name: output_paths(self._folder / subject.folder, plan.names)
            for subject in subjects
        }
        self.summaries = {"out_table": self._folder / plan.table} if plan.table else {}
        if "out_report" in plan.names:
            self.summaries["out_index"] = self._folder / "index.html"
        self.summaries["out_sidecar"] = self._folder / "study.json"
        self._check_outputs()
        if plan.resume and not plan.force:
            self._check_nobody_is_dropped()
        self._failed: dict[str, str] = {}
        self._jobs: dict[str, FitJob] = {}
        self._protocols: dict[str, Protocol] = {}
        self._groups: dict[Path, list[str]] = defaultdict(list)
        for subject in subjects:
            self._enrol(subject)
        self._check_networks()

    def run(self, run_jobs: Runner) -> None:
        """Do the work, and raise ValueError at the end if any subject failed."""
        # Until the end, an earlier table and index would describe other maps.
        kept = [*self.summaries.values(), *self._inputs]
        self._retire(self.summaries, keep=kept)
        for path in self.summaries.values():
            path.unlink(missing_ok=True)
        try:
            self._train(run_jobs)
            self._fit(run_jobs)
        finally:
            shutil.rmtree(self._noise_folder, ignore_errors=True)
        for name in self._failed:
            self._retire(self._outputs[name], keep=self._inputs)
        self._summarise()
        raise_for_failures(self._failed, len(self._outputs))

    def _retire(self, outputs: Mapping[str, Path], keep: Collection[Path]) -> None:
        for note in retire_outputs(outputs["out_sidecar"], keep=keep):
            logger.warning(note)

    def _check_outputs(self) -> None:
        paths = [path for own in self._outputs.values() for path in own.values()]
        paths += self.summaries.values()
        paths += [self._plan.save_network] if self._plan.save_network else []
        check_outputs(
            paths, inputs=self._inputs, force=self._plan.overwrite, resumable=True
        )

    def _check_nobody_is_dropped(self) -> None:
        try:
            earlier = read_sidecar(self.summaries["out_sidecar"]).get("subjects", [])
        except (ValueError, OSError):
            return
        dropped = [
            name
            for name in earlier
            if name not in self._outputs and (self._folder / name / SIDECAR).exists()
        ]
        if dropped:
            others = f" and {len(dropped) - 1} more" if len(dropped) > 1 else ""
            raise ValueError(
                f"{self._plan.out_dir}: the pattern misses the finished subject "
                f"{dropped[0]}{others}, which the table and index would lose. Give "
                "the whole study's pattern, as finished subjects are not fitted "
                "again, or move the unwanted subjects' folders out of --out_dir."
            )

    def _enrol(self, subject: Subject) -> None:
        name = subject.name
        if subject.problem:
            self._fail(name, subject.problem)
            return
        try:
            with collected_warnings():  # the fit will give them again
                protocol = check_protocol(subject.files, self._settings)
            checksums = describe_files(subject.files)
        except USER_ERRORS as error:
            self._fail(name, one_line(error))
            return
        logger.info("%s: %s", name, ", ".join(map(str, subject.files.values())))
        files = {role: path.absolute() for role, path in subject.files.items()}
        self._protocols[name] = protocol
        self._jobs[name] = FitJob(
            name, files, checksums, self._outputs[name], self._settings
        )
        if self._settings.has_network and not self._plan.separate_networks:
            own = self._folder / networks.network_name(protocol, self._settings)
            self._groups[self._given_network or own].append(name)

    def _check_networks(self) -> None:
        if self._plan.save_network and len(self._groups) > 1:
            raise ValueError(
                f"--save_network saves one network, but the subjects have "
                f"{len(self._groups)} sets of b-values. Leave it out: every network is "
                "kept in --out_dir."
            )
        for path, members in self._groups.items():
            if self._is_trained(path):
                protocols = [self._protocols[name] for name in members]
                networks.check_network(path, protocols, self._settings)
            else:
                check_outputs([path], force=self._plan.overwrite, resumable=True)

    def _is_trained(self, network: Path) -> bool:
        return network == self._given_network or (
            self._plan.resume and network.exists()
        )

    def _fail(self, name: str, reason: str) -> None:
        logger.error("%s failed: %s", name, reason)
        self._failed[name] = reason
        self._jobs.pop(name, None)

    def _train(self, run_jobs: Runner) -> None:
        for path, members in self._groups.items():
            if not self._is_trained(path):
                self._train_group(run_jobs, path, members)
            members = [name for name in members if name in self._jobs]
            checksum = describe_files({"network": path}) if members else {}
            for name in members:
                job = self._jobs[name]
                self._jobs[name] = replace(
                    job,
                    files={**job.files, "network": path},
                    checksums={**job.checksums, **checksum},
                )
            if members and self._plan.save_network:
                with whole_outputs({"copy": self._plan.save_network}) as partial:
                    shutil.copyfile(path, partial["copy"])

    def _train_group(self, run_jobs: Runner, path: Path, members: list[str]) -> None:
        logger.info("Sampling tissue for %s; subjects: %d.", path.name, len(members))
        tasks = {
            name: networks.SampleJob(self._jobs[name], len(members), self._noise_folder)
            for name in members
        }
        samples = {}
        for name, outcome in run_jobs(networks.take_sample, tasks):
            if outcome.error:
                self._fail(name, outcome.error)
            else:
                samples[name] = outcome.value
        # Jobs end in any order, and the training must not depend on it.
        names = sorted(samples)
        if not names:
            return
        task = networks.TrainingJob(
            [samples[name] for name in names],
            self._protocols[names[0]],
            self._settings,
            path,
        )
        [(_, outcome)] = run_jobs(networks.train_network, {path.name: task})
        for doubt in outcome.value or ():
            logger.warning(doubt)
        if outcome.error:
            for name in names:
                self._fail(name, f"the network could not be trained: {outcome.error}")

    def _fit(self, run_jobs: Runner) -> None:
        jobs = {}
        for name, job in self._jobs.items():
            if not (self._plan.resume and is_finished(job)):
                noise = networks.noise_cache(job, self._noise_folder)["out_noise"]
                cached = {"noise": noise} if noise.exists() else {}
                jobs[name] = replace(job, files={**job.files, **cached})
        logger.info(
            "Subjects to fit: %d; up to date: %d.",
            *(len(jobs), len(self._jobs) - len(jobs)),
        )
        for count, (name, outcome) in enumerate(run_jobs(run_fit, jobs), start=1):
            if outcome.error:
                self._fail(name, outcome.error)
                continue
            for doubt in outcome.value:
                logger.warning("%s: %s", name, doubt)
            logger.info("%s is done (%d of %d).", name, count, len(jobs))

    def _summarise(self) -> None:
        sidecars = [job.outputs["out_sidecar"] for job in self._jobs.values()]
        with whole_outputs(self.summaries) as partial:
            if "out_table" in partial:
                write_regions(partial["out_table"], map(read_sidecar, sidecars))
            if "out_index" in partial:
                subjects = (
                    (path.parent.relative_to(self._folder), read_sidecar(path))
                    for path in sidecars
                )
                write_index(partial["out_index"], subjects, self._failed)
            record = {
                "subjects": list(self._jobs),
                "failed": sorted(self._failed),
                "settings": self._settings.describe(),
                "networks": {path.name: group for path, group in self._groups.items()},
                "outputs": {
                    key: {"file": relative_name(path, self._folder)}
                    for key, path in self.summaries.items()
                    if key != "out_sidecar"
                },
            }
            write_sidecar(partial["out_sidecar"], record)
