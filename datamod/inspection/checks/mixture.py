"""Checks each dataset's ("part's") share of an epoch of a mixture, and how often it repeats."""

import numpy as np

from datamod.epoch.mixing import PartsSampler
from datamod.epoch.plan import Epoch
from datamod.inspection.findings import Facts
from datamod.inspection.inspected import Inspected

_MANY_PASSES = 4  # a part that is read this often in an epoch gets a remark


def describe_mixture(inspected: Inspected, epoch: Epoch) -> Facts | None:
    """Returns the parts' shares, or None unless the data is a mixture.

    `parts` is counted in the first epoch, and `schedule` has the expected shares in each phase.
    """
    if not (data := inspected.data.regrouped).members or not len(epoch.rows):
        return None
    plan, names = inspected.factory.loader("train").plan(), list(data.members)
    sampler = plan.samplers[-1] if plan is not None else None
    sizes = np.array([len(part.rows["train"]) for part in data.members.values()])
    tokens_in = (part.training_tokens() for part in data.members.values())
    counted = [each for each in tokens_in if each is not None]
    held = np.array([each.sum() for each in counted]) if counted else None
    owners = np.searchsorted(sizes.cumsum(), epoch.rows, "right")
    draws = np.bincount(owners, minlength=len(names))
    tokens = (
        np.bincount(owners, np.concatenate(counted)[epoch.rows], len(names)) if counted else None
    )
    if isinstance(sampler, PartsSampler) and not epoch.is_whole:
        draws = np.rint(draws * (len(sampler) / draws.sum())).astype(np.int64)

    def mixes(draws: np.ndarray, tokens: np.ndarray | None) -> list[Facts]:
        return [
            {
                "name": name,
                "draw_share": draws[n] / draws.sum(),
                "token_share": None if tokens is None else tokens[n] / max(tokens.sum(), 1),
                "passes": draws[n] / sizes[n],
            }
            for n, name in enumerate(names)
        ]

    parts: list[Facts] = [
        mix | {"rows": sizes[n], "tokens": None if held is None else held[n], "draws": draws[n]}
        for n, mix in enumerate(mixes(draws, tokens))
    ]
    for part in (part for part in parts if part["passes"] >= _MANY_PASSES):
        inspected.log.remark(
            "part_repeats",
            f"The part {part['name']!r} is read {part['passes']:,.1f} times in an epoch.",
            "Lower its share in sampler.shares, or give it more data.",
        )
    schedule = []
    if isinstance(sampler, PartsSampler) and len(sampler.phases) > 1:
        for start, widths in sampler.phases:
            due = np.array(widths) / sum(widths) * len(sampler)
            due_tokens = None if held is None else due * held / sizes
            schedule.append({"after": start, "parts": mixes(due, due_tokens)})
    return {"parts": parts, "schedule": schedule}
