"""Parameters with a value or a prior for each label. Each entry is a site, such as ``noise[g]``."""

from collections.abc import Mapping, Sequence
from typing import Any

from ssgp_bayes.data.labels import Labels, format_entry_site
from ssgp_bayes.kernels.parameters import Parameter


def split_site(site: str, labels: Sequence[Any]) -> tuple[str, int | None]:
    """Return the path of ``site`` and, if it is the entry of one of ``labels``, that index."""
    for index, label in enumerate(labels):
        if site.endswith(suffix := format_entry_site("", label)):
            return site.removesuffix(suffix), index
    return site, None


def expand_per_label(
    value: Any, labels: Labels, base: Sequence[Parameter] | None = None
) -> list[Parameter]:
    """Return one entry per label: from a dict, with defaults from ``base``, or else ``value``."""
    if not isinstance(value, Mapping):
        return [value] * len(labels.names)
    entries = [None] * len(labels.names) if base is None else list(base)
    for label, entry in value.items():
        entries[labels.get_code(label)] = entry
    return entries
