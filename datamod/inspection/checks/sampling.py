"""Checks which training rows and classes the sampler draws."""

import numpy as np

from datamod import state_codec
from datamod.epoch.plan import Epoch
from datamod.indices import Indices, length_of
from datamod.inspection.findings import Facts, abbreviate
from datamod.inspection.inspected import Inspected

_SURE_DRAWS = 20  # a class expected this often is not missed by chance
_IMBALANCE = 10  # the ratio of the commonest class to the rarest that gets a remark
# A row drawn 20 times as often as usual gets a remark, or a finding if it is 10% of all draws.
_DOMINANT_SHARE, _MANY_REPEATS = 0.1, 20
_MIXED_BATCH = 8  # smaller batches are not checked for holding a single class


def describe_sampling(inspected: Inspected, epoch: Epoch) -> Facts:
    """Returns an epoch's draws and repeats, and the class counts before and after sampling."""
    train, log = inspected.factory.numbers("train"), inspected.log
    drawn = train[epoch.rows]
    repeats = np.bincount(drawn, minlength=1)
    before, after = inspected.class_counts(train), inspected.class_counts(drawn)
    if epoch.is_whole:
        _check_length(inspected, epoch)
    else:
        log.gap("sampling", f"Partial: the figures are of the first {len(drawn):,} draws.")
    if (most := int(repeats.max())) >= _MANY_REPEATS * max(len(drawn) / len(train), 1):
        message = f"Row {repeats.argmax()} is drawn {most:,} times in {len(drawn):,} draws."
        way_out = "Check the weights, or flatten them with sampler.power=0.5."
        if most > _DOMINANT_SHARE * len(drawn):
            log.finding("row_dominates", message, way_out)
        else:
            log.remark("many_repeats", message, way_out)
    if before is not None and after is not None and len(drawn):
        _check_mix(inspected, before, after, epoch.is_whole)
        _check_batches(inspected, epoch, after)
    return {
        "rows": len(train),
        "draws": len(drawn),
        "distinct_rows": int(np.count_nonzero(repeats)),
        "most_repeats": most,
        "classes_before": before,
        "classes_after": after,
        "groups": _describe_groups(inspected, epoch),
    }


def _describe_groups(inspected: Inspected, epoch: Epoch) -> list[Facts] | None:
    """Returns the counts of each group under batch_sampler=grouped, the most drawn first."""
    if (groups := inspected.batch_groups) is None:
        return None
    drawn = groups.codes[epoch.rows]
    rows, draws, batches = (
        np.bincount(codes, minlength=len(groups.values))
        for codes in (groups.codes, drawn, drawn[epoch.starts])
    )
    return [
        {"name": groups.values[n], "rows": rows[n], "draws": draws[n], "batches": batches[n]}
        for n in np.argsort(-draws, kind="stable")
        if rows[n]
    ]


def _check_length(inspected: Inspected, epoch: Epoch) -> None:
    plan = inspected.factory.loader("train").plan()
    if plan is None or state_codec.is_stateful(plan.source):  # len() may be the remainder
        return
    if (stated := length_of(plan.source)) not in (None, epoch.draws):
        inspected.log.finding(
            "wrong_length",
            f"{type(plan.source).__name__} has the length {stated:,}, but gives {epoch.draws:,}.",
            "Mend its __len__: Lightning ends epochs and sets schedules by it.",
        )


def _check_mix(inspected: Inspected, before: Indices, after: Indices, is_whole: bool) -> None:
    names = np.array(inspected.class_names, object)
    due = before / before.sum() * after.sum()
    if is_whole and (lost := names[(after == 0) & (due >= _SURE_DRAWS)].tolist()):
        inspected.log.finding(
            "class_not_drawn",
            f"The sampler draws no row of the classes {abbreviate(lost)}.",
            "Give them a weight above zero, or include them in sampler.indices.",
        )
    rarest = np.where(after > 0, after, after.max()).argmin()
    if after.max() >= _IMBALANCE * after[rarest]:
        inspected.log.remark(
            "imbalance",
            f"An epoch has {after.max():,} rows of {names[after.argmax()]!r}, and "
            f"{after[rarest]:,} of {names[rarest]!r}.",
            "sampler=weighted evens out the classes.",
        )


def _check_batches(inspected: Inspected, epoch: Epoch, counts: Indices) -> None:
    """Reports batches of a single class, if there are far more than chance would give."""
    codes = inspected.classes_of(inspected.factory.numbers("train")[epoch.rows])
    judged = epoch.sizes >= _MIXED_BATCH
    is_meant = inspected.settings.batch_sampler.name in ("per_class", "grouped")
    if codes is None or not judged.any() or is_meant:
        return
    changes = np.r_[0, np.cumsum(codes[1:] != codes[:-1])]
    starts, sizes = epoch.starts[judged], epoch.sizes[judged]
    pure = int((changes[starts] == changes[starts + sizes - 1]).sum())
    by_chance = ((counts / counts.sum()) ** np.median(sizes)).sum()
    if pure > 1 and pure / len(sizes) > 0.5 + by_chance:
        inspected.log.finding(
            "one_class_batches",
            f"{pure:,} of {len(sizes):,} training batches hold a single class.",
            "Shuffle the rows: use sampler=random, and remove loader.shuffle=false.",
        )
