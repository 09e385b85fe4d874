"""Writes an imported graph again with other couplings and default priors, in place or somewhere else."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from raybp.errors import InputError, RunError
from raybp.files.folder import TemporaryFolder
from raybp.files.paths import AnyPath, lies_within, same_file, without_secrets
from raybp.files.staging import StagedWrite
from raybp.formats.registry import check_store_name
from raybp.store.edges.building import prior_groups
from raybp.store.manifest import PartEntry
from raybp.store.model import StoredModel
from raybp.store.parts import PartContent, describe_part, write_factors
from raybp.store.saving import commit, copy_part, new_store
from raybp.store.schema import Schema
from raybp.store.workers import workers_on


class Revision(NamedTuple):
    base: StoredModel
    staged: StagedWrite
    in_place: bool
    temporary: TemporaryFolder | None

    def commit(self, schema: Schema, cluster: Any) -> StoredModel:
        old, entries = self.base.manifest, self.base.manifest.parts
        assert old.schema is not None
        new_priors = schema if schema.nodes != old.schema.nodes else None
        if new_priors or not self.in_place:
            tasks = [
                (self.staged, self.base, part, new_priors, self.in_place) for part in range(len(entries))
            ]
            entries = workers_on(cluster, partial(_in_reach, self.staged, self.base)).map(_revise_part, tasks)
        model = commit(self.staged, replace(old, parts=entries, schema=schema, imported_as=old.lineage))
        model.temporary = self.temporary
        return model


@contextmanager
def revising(base: StoredModel, output: AnyPath | None) -> Iterator[Revision]:
    """Hold the output from now on, so that a bad one is refused before the work. None: a temporary folder."""
    temporary, location = None, base.folder.location
    if output is None:
        output = os.path.join((temporary := TemporaryFolder()).location, "fitted.raybp")
    if not isinstance(output, str | os.PathLike):
        raise InputError(f"output must be the path of a store, not {output!r:.80}.")
    check_store_name(output)
    in_place = same_file(output, location)
    if not in_place and (lies_within(output, location) or lies_within(location, output)):
        raise InputError(
            f"{without_secrets(output)} and {base.folder.shown} must not lie one within the other."
        )
    with new_store(output) as staged:
        if in_place and (now := StoredModel(output)).manifest != base.manifest:
            raise RunError(f"{now.folder.shown} has changed since it was opened. Open it again.")
        yield Revision(base, staged, in_place, temporary)


def _in_reach(staged: StagedWrite, base: StoredModel) -> bool:
    return staged.is_in_reach() and base.is_in_reach()


def _revise_part(
    staged: StagedWrite, base: StoredModel, part: int, schema: Schema | None, in_place: bool
) -> PartEntry:
    """schema: if its default priors are new."""
    entry = base.manifest.parts[part] if in_place else copy_part(staged, base, part)
    if schema is None:
        return entry
    start, groups = int(base.manifest.starts[part]), base.factors_of(part)[0]
    variables = base.variables_of(part).drop_columns(["number", "label"])
    priors = prior_groups(schema, start, variables, groups, None)
    content = PartContent(
        start, variables, priors + [g for g in groups if g.series >= schema.first_edge_series]
    )
    factors = write_factors(staged, part, priors, {})
    return describe_part(content, base.part_count, entry.variables, factors, entry.edges)
