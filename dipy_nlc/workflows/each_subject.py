"""Run a simple command on one scan, or on each scan that its wildcards match."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dipy_nlc.io.outputs import check_outputs, set_aside
from dipy_nlc.io.paths import PathLike
from dipy_nlc.io.subjects import Subject
from dipy_nlc.workflows.base import describe_failure, logger, raise_for_failures
from dipy_nlc.workflows.inputs import all_files


def for_each_subject(
    subjects: Sequence[Subject],
    out_dir: PathLike,
    names: Mapping[str, str],
    process: Callable[[Mapping[str, Path], Mapping[str, Path]], list[str]],
    *,
    force: bool,
) -> dict[str, Any]:
    """Check every subject's outputs, process each, and return the last one's paths.

    Parameters
    ----------
    subjects : sequence of Subject
        If there are several, a broken one is named and the others go on.
    out_dir : str or Path
        The output folder.
    names : mapping of str to str
        Each subject's file names by key.
    process : callable
        Takes a subject's inputs and outputs, and returns its warnings.
    force : bool
        Whether existing outputs may be replaced.
    """
    root = Path(out_dir).expanduser()
    outputs = [
        {key: root / subject.folder / name for key, name in names.items()}
        for subject in subjects
    ]
    every_output = (path for paths in outputs for path in paths.values())
    check_outputs(every_output, inputs=all_files(subjects), force=force)
    failed = []
    for subject, paths in zip(subjects, outputs, strict=True):
        try:
            if subject.problem:
                raise ValueError(subject.problem)
            for doubt in process(subject.files, paths):
                logger.warning("%s: %s", subject.name, doubt)
        except Exception as error:
            if len(subjects) == 1:
                raise
            logger.error("%s failed: %s", subject.name, describe_failure(error))
            set_aside(paths.values(), root / subject.folder)
            failed.append(subject.name)
    raise_for_failures(failed, len(subjects))
    logger.info("The results are in %s.", root.absolute())
    return outputs[-1]
