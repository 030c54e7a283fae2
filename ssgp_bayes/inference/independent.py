"""Fit many series independently, continue after a failure, and resume from a directory."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from ssgp_bayes.data.labels import format_labels
from ssgp_bayes.inference.arguments import resolve_series_model, select_series_arguments
from ssgp_bayes.inference.fingerprint import compute_digest, find_result_path
from ssgp_bayes.inference.joint import fit_jointly, fit_model
from ssgp_bayes.model.bound import BoundModel
from ssgp_bayes.model.options import FitOptions
from ssgp_bayes.model.raw_columns import RawColumns
from ssgp_bayes.model.resolution import resolve_model
from ssgp_bayes.model.resolved import ResolvedModel
from ssgp_bayes.model.snapshot import CodeChangedError
from ssgp_bayes.model.spec import ModelSpec
from ssgp_bayes.posterior.combination import combine_posteriors
from ssgp_bayes.posterior.model_encoding import UserCode
from ssgp_bayes.posterior.posterior import Posterior
from ssgp_bayes.posterior.snapshots import attach_snapshots
from ssgp_bayes.posterior.storage import DamagedFileError, read_posterior


def fit_independently(
    spec: ModelSpec, options: FitOptions, columns: RawColumns, directory: Any
) -> Posterior:
    """Fit each series alone, and save it in ``directory`` unless that is ``None``."""
    labels = columns.labels
    assert labels is not None
    groups, names = labels.group_rows(), labels.names.tolist()
    columns = columns.take(np.arange(len(labels.codes)))  # Convert lists to arrays only once.
    if directory is not None:
        (directory := Path(directory).expanduser()).mkdir(parents=True, exist_ok=True)
    results: dict[int, Posterior] = {}
    errors: dict[int, Exception] = {}
    schedule = _schedule_series(groups)
    progress_bar = tqdm(schedule, "fitting", disable=not options.progress, unit=" series")
    for index in progress_bar:
        arguments = select_series_arguments(spec, columns, labels, index, groups[index])
        # A common seed would correlate the series' draws. This one depends only on the label.
        seed = [options.seed, int(compute_digest([names[index]]), 16)]
        series_options = options._replace(seed=seed, progress=False)
        try:
            bound_model = resolve_series_model(*arguments)
            results[index] = _fit_or_resume(bound_model, series_options, directory, names[index])
        except OSError:  # An error such as a full disk is not specific to this series.
            raise
        except Exception as error:
            errors[index] = error.with_traceback(None)
            progress_bar.set_postfix(failed=len(errors))
    if not results:
        errors[0].add_note(f"No series could be fitted. This is the error of {names[0]!r}.")
        raise errors[0]
    fitted_indices = sorted(results)
    dataset = columns.take(np.flatnonzero(np.isin(labels.codes, fitted_indices))).to_dataset()
    posterior = combine_posteriors(
        [results[i] for i in fitted_indices], dataset, options.progress, None
    )
    failures = [(names[i], str(errors[i]) or repr(errors[i])) for i in sorted(errors)]
    return with_failures(posterior, failures)


def with_failures(posterior: Posterior, failures: Sequence[tuple[Any, str]]) -> Posterior:
    """Return ``posterior`` with the label and the error of each omitted series in its plan."""
    if not failures:
        return posterior
    plan, (label, reason) = posterior.plan, failures[0]
    finding = (
        f"{len(failures):,} series could not be fitted, and are left out: "
        f"{format_labels([label for label, _ in failures])}. plan.failed says why for each. "
        f"For {label!r}, counting its own rows: {reason}"
    )
    plan = replace(
        plan,
        failed={str(label): reason for label, reason in failures},
        findings=(finding, *plan.findings),
        warning=f"{finding} {plan.warning}".strip(),
    )
    return replace(posterior, plan=plan)


def _schedule_series(groups: list[np.ndarray]) -> list[int]:
    """Return the series' indices by row count, so that each padded length compiles once.

    With several processes, each starts with its own subset. It then visits the other series in
    reverse order, and finds most of their results in the directory.
    """
    order = sorted(range(len(groups)), key=lambda index: len(groups[index]))
    assigned = order[jax.process_index() :: jax.process_count()]
    return list(dict.fromkeys([*assigned, *order[::-1]]))


def _fit_or_resume(
    bound_model: BoundModel, options: FitOptions, directory: Path | None, label: Any
) -> Posterior:
    if directory is None:
        return attach_snapshots(fit_jointly(bound_model, options))
    path = find_result_path(directory, label, bound_model, options)
    # Any other error in reading a file is reported, and the file is left as it is.
    with suppress(FileNotFoundError, DamagedFileError, CodeChangedError):
        return _read_result(path, bound_model, options)
    posterior = attach_snapshots(fit_jointly(bound_model, options))
    posterior.save(path)
    return posterior


def _read_result(path: Path, bound_model: BoundModel, options: FitOptions) -> Posterior:
    """Read a saved fit of ``bound_model``, which supplies any code that the file does not hold."""
    model = bound_model.model
    code = UserCode(bound_model.kernel, model.mean, model.likelihood)
    saved = Posterior(*read_posterior(path, code))
    assert isinstance(saved.fit_state.model, ResolvedModel)
    if (transform := saved.fit_state.model.transform) != model.transform:
        assert bound_model.spec is not None
        model = resolve_model(bound_model.spec, bound_model.dataset, transform).model
    model = replace(model, snapshot=saved.fit_state.model.snapshot)
    model.check_code(bound_model.dataset, with_priors=True)
    state = saved.fit_state._replace(
        model=model, options=options, spec=bound_model.spec, fit_model=fit_model
    )
    return attach_snapshots(replace(saved, fit_state=state))
