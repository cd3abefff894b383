import copy
import json
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils import data

from datamod import DataModule, batch_samplers, collate
from datamod.errors import ConfigError, DataWarning
from datamod.sources import ArrayDataset, Ragged
from tests.support import Apply, GlobalShuffle, Record, Stream, flat, lists, noisy

LABELS = (np.arange(100) % 10 == 0).astype(np.int64)  # 90 and 10
SKEWED = ArrayDataset(np.arange(100), LABELS)


def rows(loader):
    return [row for batch in loader for row in batch[0].tolist()]


def test_the_splits_share_one_dataset_and_cover_it():
    module = DataModule(SKEWED, split={"val": 0.2, "test": 10}, batch_size=7, drop_last=True)
    train, val, test = (module.indices(part).tolist() for part in ("train", "val", "test"))
    assert sorted(train + val + test) == list(range(100))
    assert module.info.sizes == {"train": 70, "val": 20, "test": 10}
    assert sorted(rows(module.train_dataloader())) == train
    assert (rows(module.val_dataloader()), rows(module.test_dataloader())) == (val, test)
    assert rows(module.predict_dataloader()) == list(range(100))
    for loader in (module.train_dataloader(), module.val_dataloader()):
        assert loader.dataset.dataset is SKEWED and "gather" in loader.explain()


def test_the_defaults():
    module = DataModule()
    assert (module.info.input_shape, module.info.num_classes, module.info.label) == (
        (1, 8, 8),
        10,
        "1",
    )
    assert next(iter(module.train_dataloader()))[0].shape == (32, 1, 8, 8)
    with pytest.raises(ConfigError, match=r"split\.test"):
        module.test_dataloader()
    with pytest.raises(ConfigError, match="Did you mean val"):
        module.indices("valid")
    assert DataModule(split={"val": 0}).val_dataloader() == []


def test_shuffle_and_batching_can_be_turned_off():
    module = DataModule(SKEWED, shuffle=False, batch_size="none")
    assert [int(row) for row, _ in module.train_dataloader()] == module.indices("train").tolist()


def test_a_plain_loop_gets_new_epochs_and_can_resume():
    first, second = DataModule(SKEWED), DataModule(SKEWED)
    assert rows(first.train_dataloader()) != rows(first.train_dataloader())
    next(batches := iter(first.train_dataloader()))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert rows(second.train_dataloader()) == rows(batches)
    assert rows(second.train_dataloader()) == rows(first.train_dataloader())


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_it_can_be_copied(clone):
    module = DataModule(SKEWED, sampler="weighted", num_workers=1)
    list(module.train_dataloader())
    assert rows(clone(module).train_dataloader()) == rows(module.train_dataloader())


class EveryRowTwice(data.Sampler):
    def __len__(self):
        return 200

    def __iter__(self):
        return iter(np.random.permutation(200) // 2)


@pytest.mark.parametrize(
    "order",
    [
        {"sampler": "weighted"},
        {"sampler": {"name": "random", "replacement": True}},
        {"sampler": {"share": 0.5}},
        {"sampler": GlobalShuffle},
        {"sampler": lambda train: range(len(train))},
        {"sampler": EveryRowTwice()},
        {"sampler": data.RandomSampler(SKEWED)},
        {"sampler": data.SequentialSampler(SKEWED)},
        {"sampler": data.WeightedRandomSampler([1] * 100, 100)},
        {"sampler": data.WeightedRandomSampler([1] * 100, 100, replacement=False)},
        {"batch_sampler": {"name": "fixed", "sampler": "weighted"}},
        {"batch_sampler": {"name": "per_class", "classes": 2, "rows": 2}},
        {"batch_sampler": data.BatchSampler(EveryRowTwice(), 8, False)},
        {"batch_sampler": [list(range(n, n + 2)) for n in range(0, 100, 2)]},
    ],
)
def test_any_sampler_draws_training_rows_only_and_keeps_its_length(order):
    module = DataModule(SKEWED, **order)
    loader, seen = module.train_dataloader(), set()
    for _ in range(15):
        batches = list(loader)
        assert len(batches) == len(loader)
        seen |= set(rows(batches))
    assert seen <= set(module.indices("train")) and len(seen) >= 40


def minority_share(dataset=SKEWED, label=None, **keys):
    module = DataModule(
        dataset,
        label=label,
        sampler={"name": "weighted", "num_samples": 10_000, **keys},
        batch_size=1000,
    )
    return LABELS[list(module.indices("train")[list(module.train_dataloader().sampler)])].mean()


@pytest.mark.parametrize(
    ("keys", "share"),
    [
        ({}, 0.5),
        ({"power": 0.5}, 0.25),
        ({"power": 0}, 0.1),
        ({"weights": [1, 27]}, 0.75),
        ({"weights": {1: 9}}, 0.5),
        ({"weights": 1 + 8 * LABELS}, 0.5),
        ({"weights": torch.tensor(LABELS), "power": 0}, 1),
        ({"weights": 1}, 1),
        ({"by": LABELS}, 0.5),
    ],
)
def test_weighted_balances_classes_or_follows_its_weights(keys, share):
    assert minority_share(**keys) == pytest.approx(share, abs=0.02)


def test_weights_come_from_the_training_rows_only():
    labels = np.array([0, 0, 0, 1] + [1] * 50)
    module = DataModule(
        ArrayDataset(labels, labels),
        split={"name": "given", "val": range(4, 54)},
        sampler="weighted",
    )
    assert module.train_dataloader().sampler.weights.tolist() == pytest.approx([1 / 3] * 3 + [1])


@pytest.mark.parametrize(
    ("sample", "label"),
    [
        (lambda n: (noisy(n), int(LABELS[n])), None),
        (lambda n: [noisy(n), torch.tensor([LABELS[n]]), "more"], None),
        (lambda n: {"x": n, "label": ["cat", "dog"][LABELS[n]]}, None),
        (lambda n: Record(n, float(LABELS[n])), None),
        (lambda n: ({"ids": n, "mask": n % 2}, int(LABELS[n])), None),
        (lambda n: {"x": n, "meta": {"rare": bool(LABELS[n])}}, "meta.rare"),
    ],
)
def test_labels_are_found_in_any_sample(sample, label):
    assert minority_share(Apply(100, sample), label) == pytest.approx(0.5, abs=0.02)


def test_offered_labels_spare_the_decoding_and_a_scan_happens_once():
    reads = Counter()
    dataset = Apply(100, lambda n: reads.update([n]) or (n, int(LABELS[n])))
    DataModule(dataset, sampler="weighted").setup()
    assert reads == Counter([0, *range(100)])
    reads.clear()
    dataset.targets, dataset.classes = LABELS.tolist(), ["common", "rare"]
    assert minority_share(dataset, weights={"rare": 9}) == pytest.approx(0.5, abs=0.02)
    module = DataModule(data.Subset(dataset, range(50)), sampler="weighted")
    module.setup()
    assert set(reads) == {0} and module.info.classes == ["common", "rare"]
    dataset.targets = [1 - LABELS[0]] * 100  # which the first sample contradicts
    assert minority_share(dataset) == pytest.approx(0.5, abs=0.02)


def test_a_scan_names_a_bad_sample_or_skips_it():
    dataset = Apply(100, lambda n: (1 / (n - 73), n % 2))
    with pytest.raises(ZeroDivisionError, match="sample 73 of Apply"):
        DataModule(dataset).setup()
    assert DataModule(dataset, on_error="skip", num_workers=2).info.num_classes == 2


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([1, 3] * 20, [0, 1, 2, 3]),
        ([-1, 1] * 20, [-1, 1]),
        (["b", "a"] * 20, ["a", "b"]),
        (np.array(["b", "a"] * 20, object), ["a", "b"]),
        (np.array([1, 0] * 20, object), [0, 1]),
        (np.linspace(0, 1, 40), None),
        (range(40), None),
    ],
)
def test_which_labels_are_classes(labels, classes):
    dataset = ArrayDataset(np.ones((40, 3)), labels)
    assert DataModule(dataset).info.classes == classes
    if classes is None:
        with pytest.raises(ConfigError, match="needs class labels"):
            DataModule(dataset, sampler="weighted").setup()


def test_a_subset_sets_the_epochs_length():
    loader = DataModule(
        SKEWED, split={"val": 0}, sampler={"indices": range(20)}, batch_size=10
    ).train_dataloader()
    assert (len(loader), len(loader.sampler), sorted(rows(loader))) == (2, 20, list(range(20)))
    share = DataModule(SKEWED, sampler={"share": 0.25}).train_dataloader()
    assert sorted(first := rows(share)) == sorted(rows(share)) and len(set(first)) == 20


def test_a_subsets_held_out_rows_are_left_out_with_a_warning():
    module = DataModule(
        SKEWED, split={"name": "given", "val": [1, 2]}, sampler={"indices": [0, 1, 2, 50]}
    )
    with pytest.warns(DataWarning, match="2 of the 4 rows"):
        assert sorted(rows(module.train_dataloader())) == [0, 50]


def test_a_mixture_of_datasets_by_share():
    both = data.ConcatDataset([np.zeros(900, int), np.ones(100, int)])
    module = DataModule(both, sampler={"shares": [1, 3]})
    assert Counter(flat(module.train_dataloader())) == {0: 200, 1: 600}


@pytest.mark.parametrize("workers", [0, 2])
def test_each_split_has_its_own_transform(workers):
    transform = {"train": lambda tag: tag + "A", "eval": lambda tag: tag + "B", "field": 1}
    module = DataModule(
        Apply(10, lambda n: (n, "")), transform=transform, batch_size=1, num_workers=workers
    )
    pairs = list(zip(module.train_dataloader(), module.val_dataloader()))
    assert [(train[1], val[1]) for train, val in pairs] == [(("A",), ("B",))] * 2


def test_validation_repeats_exactly_and_is_not_augmented():
    module = DataModule(Apply(20, noisy), transform={"train": np.negative})
    loader = module.val_dataloader()
    assert lists(loader) == lists(loader) == lists(module.val_dataloader())
    assert min(map(min, flat(loader))) >= 0 >= max(map(max, flat(module.train_dataloader())))


def test_datasets_get_python_ints():
    module = DataModule(Apply(5, lambda n: type(n).__name__))
    assert {name for batch in module.train_dataloader() for name in batch} == {"int"}


TEXTS = ArrayDataset(
    ids=Ragged([[7] * (1 + n % 20) for n in range(200)]),
    extra=np.ones((200, 3)),
    label=np.arange(200) % 2,
)


def test_auto_pads_ragged_columns_on_the_fast_path():
    module = DataModule(TEXTS, shuffle=False, batch_size=4, split={"val": 0})
    batch = next(iter(loader := module.train_dataloader()))
    assert (batch["ids"].shape, batch["extra"].shape) == ((4, 4), (4, 3))
    assert "gather" in loader.explain() and module.info.shapes == {
        "ids": (None,),
        "extra": (3,),
        "label": (),
    }


@pytest.mark.parametrize(
    "dataset", [TEXTS, Apply(200, lambda n: {"ids": [7] * (1 + n % 20), "label": n % 2})]
)
def test_the_token_budget_covers_the_collates_rounding_and_validation(dataset):
    batching = {"name": "token_budget", "max_tokens": 50, "sampler": "weighted"}
    module = DataModule(dataset, batch_sampler=batching, collate={"name": "pad", "multiple_of": 8})
    validation = list(module.val_dataloader())
    assert all(batch["ids"].numel() <= 50 for batch in [*module.train_dataloader(), *validation])
    assert (
        flat(batch["ids"].count_nonzero(1) for batch in validation)
        == (1 + module.indices("val") % 20).tolist()
    )


def test_a_sample_over_the_budget_is_named_or_truncated():
    with pytest.raises(ConfigError, match=r"(?s)Row \d*[13579]9 is 20 long.*truncate=true"):
        DataModule(TEXTS, batch_sampler={"max_tokens": 19}).setup()
    module = DataModule(TEXTS, batch_sampler={"max_tokens": 9, "truncate": True})
    assert max(batch["ids"].numel() for batch in module.train_dataloader()) == 9


def test_a_collate_may_be_an_object():
    for given in ({"collate": collate.AsList()}, {"collate_fn": collate.AsList()}):
        assert type(next(iter(DataModule(SKEWED, **given).val_dataloader()))[0]) is list


def test_a_datasets_own_parts_are_kept():
    module = DataModule({"train": np.arange(50), "test": np.arange(100, 105)})
    assert module.info.sizes == {"train": 40, "val": 10, "test": 5}
    assert (
        flat(module.test_dataloader()) == list(range(100, 105))
        and max(flat(module.val_dataloader())) < 50
    )
    with pytest.raises(ConfigError, match="its own test part"):
        DataModule({"train": range(50), "test": range(5)}, split={"test": 0.1}).setup()


def test_streams():
    module = DataModule(
        {"train": Stream(6), "val": Stream(3)},
        transform={"train": lambda n: -n},
        num_workers=2,
        batch_size=2,
    )
    assert sorted(flat(module.train_dataloader())) == list(range(-5, 1))
    assert sorted(flat(module.val_dataloader())) == [0, 1, 2]
    assert module.info.sizes == {"train": None, "val": None, "test": 0}
    with pytest.raises(ConfigError, match=r"dataset\.shard"):
        DataModule(Stream(6), rank=0, world_size=2).train_dataloader()
    for shard, expected in ((True, [1, 3, 5]), (False, list(range(6)))):
        assert (
            flat(DataModule(Stream(6), rank=1, world_size=2, shard=shard).train_dataloader())
            == expected
        )


def test_num_classes_overrules_the_guess():
    x = np.ones((40, 2))
    assert DataModule(ArrayDataset(x, np.arange(40.0) % 3), num_classes=4).info.classes == [
        0,
        1,
        2,
        3,
    ]
    assert DataModule(ArrayDataset(x, np.arange(40) % 3), num_classes=0).info.classes is None
    with pytest.raises(ConfigError, match="Row 2 has the label 2"):
        DataModule(ArrayDataset(x, np.arange(40) % 3), num_classes=2).setup()


@pytest.mark.parametrize("test", [ArrayDataset(np.arange(5)), ArrayDataset(np.arange(5), [-1] * 5)])
def test_a_test_part_needs_no_labels(test):
    assert DataModule({"train": SKEWED, "test": test}, sampler="weighted").info.classes == [0, 1]


def test_labels_from_an_attribute_leave_the_samples_label_in_place():
    dataset = Apply(100, lambda n: (n, int(LABELS[n])))
    dataset.kinds = np.array(["common", "rare"])[LABELS]
    info = DataModule(dataset, label="kinds").info
    assert (info.label, info.classes, info.labels) == ("1", ["common", "rare"], [0, 1])


class OneClassAtATime:
    def __init__(self, sampler, labels):
        self.sampler, self.labels = sampler, labels

    def __iter__(self):
        return iter([[row for row in self.sampler if self.labels[row] == k] for k in (0, 1)])


def test_batch_samplers_per_row_arguments_follow_the_training_rows():
    spec = {"_target_": f"{__name__}.OneClassAtATime", "labels": LABELS.tolist()}
    assert [
        set(y.tolist()) for _, y in DataModule(SKEWED, batch_sampler=spec).train_dataloader()
    ] == [{0}, {1}]
    ready = batch_samplers.PerClassBatchSampler(data.RandomSampler(SKEWED), LABELS, 2, 4)
    module = DataModule(SKEWED, batch_sampler=ready)
    assert {(len(y), int(y.sum())) for _, y in module.train_dataloader()} == {(8, 4)}
    assert set(rows(module.train_dataloader())) == set(module.indices("train"))


def framed(sample):
    ids = [101, *sample["ids"], 102]
    return {"input_ids": ids, "mask": [1] * len(ids), "extra": sample["extra"]}


def test_padding_and_the_budget_follow_the_transform():
    module = DataModule(TEXTS, batch_sampler={"max_tokens": 44}, transform={"train": framed})
    assert max(batch["input_ids"].numel() for batch in module.train_dataloader()) == 44
    assert max(batch["ids"].numel() for batch in module.val_dataloader()) <= 44
    batch = next(iter(DataModule(TEXTS, transform={"train": framed}).train_dataloader()))
    assert batch["mask"].shape == batch["input_ids"].shape


def test_the_budget_covers_a_shared_width_and_never_cuts_features():
    pairs = Apply(50, lambda n: ([1] * (1 + n % 4), [2] * (9 + n % 5)))
    module = DataModule(pairs, batch_sampler={"max_tokens": 30, "by": 0}, collate={"shared": True})
    assert max(first.numel() for first, _ in module.train_dataloader()) <= 30
    features = Apply(50, lambda n: {"ids": [1] * (1 + n), "embedding": torch.zeros(99)})
    for batch in DataModule(
        features, batch_sampler={"max_tokens": 20, "truncate": True}
    ).train_dataloader():
        assert batch["embedding"].shape[1] == 99 and batch["ids"].numel() <= 20


@pytest.mark.parametrize(
    "wrap", [data.TensorDataset, lambda x: [(torch.from_numpy(r.numpy()),) for r in x]]
)
def test_a_transform_that_works_in_place_does_not_change_the_source(wrap):
    x = torch.zeros(10, 2)
    module = DataModule(wrap(x), transform={"train": lambda t: t.add_(1), "field": 0})
    assert all(batch[0].eq(1).all() for batch in module.train_dataloader()) and not x.any()


def test_listed_names_are_matched_to_the_samples_numbers_and_other_columns_are_no_label():
    dataset = Apply(30, lambda n: (noisy(n), n % 3))
    dataset.labels, dataset.grade = ["cat", "zebra", "dog"] * 10, np.arange(30) % 5
    info = DataModule(dataset).info
    assert dict(zip(info.classes, info.labels)) == {"cat": 0, "zebra": 1, "dog": 2}
    info = DataModule(dataset, label="grade").info
    assert (info.input, info.label, info.num_classes) == ("0", None, 5)


def test_the_label_is_found_after_a_transform_renames_it():
    info = DataModule(SKEWED, transform={"train": lambda pair: {"y": pair[1], "x": pair[0]}}).info
    assert (info.input, info.label) == ("x", "y")


@pytest.mark.parametrize("collate_option", ["auto", "pad"])
def test_a_field_that_is_seldom_long_is_padded_and_budgeted(collate_option):
    dataset = Apply(
        1000,
        lambda n: {
            "ids": [1] * (1 + n % 9),
            "tags": np.ones(60 if n == 777 else 1),
            "pair": [0, 1],
        },
    )
    module = DataModule(
        dataset, split={"val": 0}, batch_sampler={"max_tokens": 64}, collate=collate_option
    )
    batches = list(module.train_dataloader())
    assert max(field.numel() for batch in batches for field in (batch["ids"], batch["tags"])) <= 64
    assert all(batch["pair"].shape == (len(batch["ids"]), 2) for batch in batches)


def test_lengths_come_from_the_tokenised_samples():
    texts = Apply(400, lambda n: {"text": "a " * (1 + n % 20), "features": np.ones(50)})

    def tokenise(sample):
        return {"ids": [1] * len(sample["text"].split()), "features": sample["features"]}

    keys = {"transform": {"train": tokenise}, "split": {"val": 0}}
    bucketed = DataModule(texts, batch_sampler={"name": "bucket", "batch_size": 20}, **keys)
    assert all(batch["ids"].all() for batch in bucketed.train_dataloader())
    texts.lengths = [1] * 400
    budgeted = DataModule(texts, batch_sampler={"max_tokens": 40}, **keys)
    assert max(batch["ids"].numel() for batch in budgeted.train_dataloader()) == 40


@pytest.mark.parametrize(
    "keys",
    [
        {"sampler": data.WeightedRandomSampler(LABELS, 100)},
        {"sampler": {"weights": LABELS}},
        {"sampler": {"weights": {0: 0}}, "label": LABELS},
        {"sampler": {"weights": 1}, "split": {"name": "group", "by": np.arange(100) // 10}},
    ],
)
def test_per_row_settings_are_for_the_source_alone(keys):
    module = DataModule({"train": SKEWED, "test": ArrayDataset(np.arange(5))}, **keys)
    assert {row % 10 for row in rows(module.train_dataloader())} == {0}


def test_per_row_arguments_may_come_from_a_target_beside_a_test_part():
    labels = {"_target_": "numpy.array", "_args_": [LABELS.tolist()]}
    spec = {"_target_": f"{__name__}.OneClassAtATime", "labels": labels}
    module = DataModule({"train": SKEWED, "test": SKEWED}, batch_sampler=spec)
    assert [set(y.tolist()) for _, y in module.train_dataloader()] == [{0}, {1}]


def test_a_short_key_wins_over_the_loaders_own_also_when_it_unsets_it():
    assert DataModule(loader={"batch_size": 8}, batch_size=None).batch_size == 32
