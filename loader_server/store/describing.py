"""Describe a store, once all of its parts are there."""

from collections import Counter
from collections.abc import Sequence

import msgspec
import xxhash

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import Schema
from loader_server.problems import BAD_MASK, Problem, as_utf8
from loader_server.sources.opening import Source
from loader_server.store.manifest import READING, Description
from loader_server.store.parts.orders import BuildPlan, Part

_SHOWN_CAUSES = 8


class MostlyBad(LoaderError):
    """More than half of a source's samples would be skipped."""

    def __init__(self, problems: list[Problem], kept: int) -> None:
        super().__init__(
            f"{printable(problems[0].file)}: {len(problems)} of {len(problems) + kept} samples "
            "would be skipped, which is more than half. `loader-server check` names each bad one."
            + _first_of_each_cause(problems)
        )
        self.problems = problems


def describe(source: Source, plan: BuildPlan, whole: Part, recipe: str) -> Description:
    """Return the description, or raise what only all the samples together can tell."""
    column_map, tally = source.column_map, whole.tally
    if len(whole.problems) > tally.count:
        raise MostlyBad(whole.problems, tally.count)
    tally.refuse_doubts(Schema(plan.schema), plan.assumed)
    where = printable(source.samples.files[0])
    fields = tuple(tally.finished(field, where) for field in plan.schema)
    content = msgspec.msgpack.encode((fields, plan.settings, source.mirror, tally.digest))
    altered = {"shrunk": tally.is_shrunk, "recompressed": tally.is_lossy}
    return Description(
        fingerprint=xxhash.xxh3_128_hexdigest(content),
        count=tally.count,
        schema=fields,
        settings=plan.settings,
        mirror=source.mirror,
        has_splits=tally.has_splits,
        extremes=[sample for _, sample in tally.extents],
        altered=[word for word, holds in altered.items() if holds],
        skipped=len(whole.problems),
        source_format=column_map.format,
        roles=column_map.roles,
        notes=list(map(as_utf8, tally.warnings(Schema(plan.schema)))),
        recipe=recipe,
        remarks=list(map(as_utf8, source.remarks)),
        of_skipped=list(map(as_utf8, _warnings(whole.problems, whole.dropped))),
        assumed={name: as_utf8(value) for name, value in plan.assumed.items()},
        reading=READING,
        dropped=len(whole.dropped),
        maskless=tally.maskless_note(),
        gap=whole.gap,
        has_given_classes=bool(column_map.flags.classes or column_map.flags.like),
        blanks={key: as_utf8(note) for key, note in tally.blanks.items()},
    )


def _warnings(skipped: Sequence[Problem], dropped: Sequence[Problem]) -> list[str]:
    """Return one warning each for the skipped samples, the dropped boxes and the dropped masks."""
    masks = [problem for problem in dropped if problem.cause == BAD_MASK]
    boxes = [problem for problem in dropped if problem.cause != BAD_MASK]
    fates = (
        (f"{_counted(skipped, 'sample', 'samples')} skipped", skipped),
        (f"{_counted(boxes, 'box', 'boxes')} dropped from images that stay", boxes),
        (f"{_counted(masks, 'mask', 'masks')} dropped, in whole or in part", masks),
    )
    return [
        f"{fate}. `loader-server check` names each bad one.{_first_of_each_cause(problems)}"
        for fate, problems in fates
        if problems
    ]


def _counted(problems: Sequence[Problem], one: str, several: str) -> str:
    return f"1 {one} is" if len(problems) == 1 else f"{len(problems)} {several} are"


def _first_of_each_cause(problems: Sequence[Problem]) -> str:
    counts = Counter(problem.cause for problem in problems).most_common(_SHOWN_CAUSES)
    firsts = {problem.cause: problem for problem in reversed(problems)}
    return "".join(f"\n  {firsts[cause]} ({count} in all)" for cause, count in counts)
