"""Builds the table of `datamod suspects`: the training rows whose labels may be wrong."""

import json
import math
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from datamod.aliases import Config, State
from datamod.config.parse import data_groups
from datamod.config.rules import check_data_config
from datamod.errors import ConfigError
from datamod.indices import count_below
from datamod.inspection.inspected import Inspected
from datamod.inspection.render import html
from datamod.inspection.render.batch import batch_examples
from datamod.inspection.render.shown import Examples
from datamod.pipeline.data.exclusions import data_checksum, excluded_rows
from datamod.pipeline.describe import describe_data
from datamod.pipeline.factory import Factory
from datamod.pipeline.transforms import Stages
from datamod.randomness.seeding import derive, seed_globals
from datamod.state_codec import require_version
from datamod.training.applying.predictions import OutputColumns, as_written, cells
from datamod.training.row_losses.keeping import FILE, MOST_ROWS, VERSION, mean_losses

_USUAL_SHARE, _USUAL_MOST = 0.01, 1000  # the default number of suspects: a share, with a cap
_SHOWN = 48  # samples on the HTML page


class _Unaugmented(Factory):
    """A factory that applies the evaluation transforms to every split."""

    def stages(self, split: str) -> Stages:
        return super().stages("val")


class Suspects:
    """The table of a run's training rows with the highest mean loss.

    `top` is the number of rows to list, or as a float their share of the training rows. The rows of
    the run's dataset.exclude are appended, so that the table can replace that setting's list.
    """

    def __init__(self, folder: Path, config: Config, top: int | float | None) -> None:
        about, records = _read(folder / FILE)
        seed_globals(derive(config["seed"], "weights"))  # as in training, for a random dataset
        self._factory = _Unaugmented(check_data_config(data_groups(config)), about["dataset"])
        data = self._factory.data
        if data.size != about["size"] or (data.record and not data.record.is_training_data):
            raise ConfigError(
                "The data has changed since the run, so its row numbers may mean other rows.\n"
                "Give the run's own data with dataset.path, or train again."
            )
        self.files, count = data.reader.files, len(data.rows["train"])
        if top is None:
            top = min(math.ceil(count * _USUAL_SHARE), _USUAL_MOST)
        elif isinstance(top, float):
            top = max(round(count * top), 1)
        sources = [part.source for part in data.members_or_self]
        self.checksum = data_checksum(sources)
        excluded = excluded_rows(config["dataset"].get("exclude") or [], sources)
        worst = records[np.argsort(-mean_losses(records), kind="stable")[:top]]
        self._rows, rows = worst["row"], np.concatenate([worst["row"], excluded])
        places = data.reader.places_of(rows)
        names = dict.fromkeys(name for place in places for name in place)
        self.columns: OutputColumns = {
            "row": rows.tolist(),
            **{name: [place.get(name, "") for place in places] for name in names},
            **{name: each + [""] * len(excluded) for name, each in self._labels(worst).items()},
            "score": [f"{loss:.4g}" for loss in mean_losses(worst)] + ["excluded"] * len(excluded),
        }
        self.summary = f"the {len(worst):,} of {count:,} training rows with the highest mean loss"
        if len(records) < min(count, MOST_ROWS):
            self.summary += f" (only {len(records):,} have one)"
        if len(excluded):
            self.summary += f", and the {len(excluded):,} that the run excluded"

    def to_html(self) -> str:
        """Returns a page with the worst rows' samples, without augmentation, and the table."""
        lines = [dict(zip(self.columns, map(str, line))) for line in zip(*self.columns.values())]
        train, inspected = self._factory.numbers("train"), Inspected(self._factory)
        shown = []
        for row, at, line in zip(self._rows, count_below(train, self._rows[:_SHOWN]), lines):
            if at < len(train) and train[at] == row:  # dataset.exclude may have grown since
                batch = inspected.batch_of(np.array([at]))
                shown.append(_captioned(batch_examples(inspected, batch, np.array([row])), line))
        together = Examples(
            [picture for each in shown for picture in each.pictures],
            [cells for each in shown for cells in each.rows],
            "A high score may also mark a row that is right but hard.",
            {name: colour for each in shown for name, colour in each.legend.items()},
            [curves for each in shown for curves in each.curves],
            [card for each in shown for card in each.cards],
            "The rows' tokens, decoded.",
        )
        galleries = {f"The worst {len(shown)}": together}
        tables = {"All suspects": [html.as_table(lines[:_USUAL_MOST])]}
        return html.samples_page("datamod suspects", self.summary, galleries, tables)

    def _labels(self, worst: np.ndarray) -> OutputColumns:
        """Returns the columns `label` and `suggested`, which are empty for masks and token tags."""
        info, labels = describe_data(self._factory), self._factory.data.reader.labels
        given, likeliest = worst["label"], worst["likeliest"]
        if info.multilabel and labels and not np.isnan(likeliest).any():
            given = labels.values[self._rows] > 0
            # `likeliest` is the class with the highest loss. The suggestion flips its flag.
            suggested = given ^ (np.arange(given.shape[1]) == likeliest[:, None])
        elif np.isnan(given).any():
            if info.classes and (classes := self._factory.data.source.classes):
                named = cells("label", classes.codes[self._rows], info)  # for a user's module
                return as_written(named, info) | {"suggested": [""] * len(worst)}
            return {name: [""] * len(worst) for name in ("label", "suggested")}
        else:
            both = np.stack([given, np.where(np.isnan(likeliest), given, likeliest)])
            given, suggested = both.astype(np.int64) if info.classes else both[..., None]
        return as_written(cells("label", given, info) | cells("suggested", suggested, info), info)


def _captioned(sample: Examples, line: dict[str, str]) -> Examples:
    """Returns one row's sample, captioned with its line of the table."""
    title = f"row {line['row']}, score {line['score']}"
    labels = {name: line[name] for name in ("label", "suggested") if line[name]}
    caption = [*(f"{name}: {text}" for name, text in labels.items()), *title.split(", ")]
    first = {"#": line["row"], "mean loss": line["score"], **labels}
    return sample._replace(
        pictures=[each._replace(caption=caption) for each in sample.pictures],
        rows=[first | cells | first for cells in sample.rows],
        curves=[each._replace(caption=caption) for each in sample.curves],
        cards=[each._replace(title=title) for each in sample.cards],
    )


def _read(file: Path) -> tuple[State, np.ndarray]:
    try:
        with file.open("rb") as opened, np.load(opened) as saved:
            about, records = json.loads(saved["about"].item()), saved.get("records", np.empty(0))
    except FileNotFoundError:
        raise ConfigError(
            f"{file.parent} has no {FILE}, as an earlier datamod trained it, or it took no step."
            "\nTrain on with `datamod resume`, or train again."
        ) from None
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise ConfigError(f"Cannot read {file}: {error}\nCopy it again, or train again.") from None
    require_version(about, VERSION, "row losses")
    if about["obstacle"]:
        raise ConfigError(f"The run has no loss for each row, as {about['obstacle']}")
    if not len(records):
        raise ConfigError(
            "No row has a loss yet.\nWait for the first checkpoint. If the run has one, its losses "
            "were not numbers, or its training_step returns no dict with row_losses."
        )
    return about, records
