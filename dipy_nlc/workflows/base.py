"""What the commands' workflows share."""

import logging
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

from dipy.workflows.workflow import Workflow

from dipy_nlc.io.images import is_nifti_name
from dipy_nlc.io.outputs import check_outputs
from dipy_nlc.io.paths import PathLike

logger = logging.getLogger("dipy_nlc")

USER_ERRORS = (ValueError, OSError, MemoryError)
"""Errors that are no fault of the program, and so get no traceback."""


class NLCWorkflow(Workflow):
    """A DIPY workflow that raises ValueError rather than skip or overwrite files.

    DIPY builds the command line from the docstring of ``run``. Its parameters must
    stand there in the signature's order, typed as string, int, float or bool, and
    every bool must default to False. Import PyTorch only inside ``run``.
    """

    optional_inputs: ClassVar[tuple[str, ...]] = ()
    """Options of ``run`` that may also follow the required inputs without a flag."""

    def claim_outputs(
        self,
        out_dir: PathLike,
        names: Mapping[str, str],
        *,
        inputs: Iterable[PathLike | None] = (),
    ) -> dict[str, Path]:
        """Return the outputs' paths, once it is known that they can be written.

        Call this before the work, and write through
        `dipy_nlc.io.outputs.whole_outputs`.

        Parameters
        ----------
        out_dir : str or Path
            The output folder, which need not exist.
        names : mapping of str to str
            File names by option, such as ``{"out_snr": "snr.nii.gz"}``.
        inputs : iterable of str, Path or None, optional
            Files that not even ``--force`` may replace.

        Returns
        -------
        dict of str to Path
            Paths under the same keys, also kept as ``last_generated_outputs``.
        """
        paths = {key: Path(out_dir).expanduser() / name for key, name in names.items()}
        check_outputs(paths.values(), inputs=inputs, force=self._force_overwrite)
        self.last_generated_outputs = paths
        return paths


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    """Raise ValueError unless an option has one of its allowed values."""
    if value not in choices:
        raise ValueError(
            f"--{option} must be one of {', '.join(choices)}, not {value!r}."
        )


def check_image_names(names: Mapping[str, str]) -> None:
    """Raise ValueError unless these options, such as ``out_D``, name NIfTI files."""
    for option, name in names.items():
        if not is_nifti_name(name):
            raise ValueError(f"--{option} must end in .nii or .nii.gz, not {name!r}.")


def wants_progress() -> bool:
    """Return whether to show progress bars, which would only clutter a log."""
    return logger.isEnabledFor(logging.INFO) and sys.stderr.isatty()


@contextmanager
def collected_warnings() -> Iterator[Callable[[], list[str]]]:
    """Hold warnings back, and yield a function that returns their distinct texts."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield lambda: list(dict.fromkeys(one_line(item.message) for item in caught))


def one_line(error: BaseException | str) -> str:
    """Return an error's message on one line, with its file where it has one."""
    if isinstance(error, OSError) and error.filename:
        error = f"{error.filename}: {error.strerror}."
    elif isinstance(error, MemoryError):
        error = f"Out of memory. {error}"
    return " ".join(part.strip() for part in str(error).splitlines())


def describe_failure(error: Exception) -> str:
    """Return why one subject of many failed, with the type of an unforeseen error."""
    foreseen = isinstance(error, USER_ERRORS)
    return one_line(error if foreseen else f"{type(error).__name__}: {error}")


def raise_for_failures(failed: Collection[str], total: int) -> None:
    """End a run over many subjects with an error that names those that failed."""
    if failed:
        names = sorted(failed)
        listed = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
        raise ValueError(f"{len(names)} of {total} subjects failed: {listed}.")
