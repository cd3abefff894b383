import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import datamod
from datamod import DataPipeline, FieldSpec
from datamod.config import registry
from datamod.config.schema.base import DatasetOptions
from datamod.config.schema.files.packing import PackingOptions
from datamod.datasets.cache import cache_folder
from datamod.datasets.regrouping import packs
from datamod.datasets.regrouping.best_fit import _by_swapping, best_fit
from datamod.errors import ConfigError, StateError
from datamod.inspection.report import inspect_data
from datamod.sources import ArrayDataset, Ragged
from tests import tiny_lm


@dataclass
class SampleOptions(PackingOptions, DatasetOptions):
    pass


class SampleReader(datamod.DatasetReader):
    uses_cache = True

    def __init__(self, options, context):
        self.files, self.arrays = [options.path], dict(np.load(options.path))
        self.lengths = self.arrays.pop("lengths")
        self.size = len(self.lengths)

    def dataset(self, fitted):
        return ArrayDataset(
            **{k: Ragged.from_flat(v, self.lengths) for k, v in self.arrays.items()}
        )

    def fields(self, fitted):
        return {"input_ids": FieldSpec("input", "tokens", (None,), codes=(9999,))}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(registry._added, "dataset", {})
    datamod.register("dataset", "samples", SampleOptions, SampleReader)


def save(lengths, **arrays):
    """By default each token is there once, so that it tells which sample it is from."""
    arrays = {"input_ids": np.arange(1, sum(lengths) + 1)} | arrays
    np.savez("a.npz", lengths=lengths, **arrays)
    return np.split(arrays["input_ids"], np.cumsum(lengths)[:-1])


def pipeline(pack=16, dataset=None, **groups):
    keys = {"name": "samples", "path": "a.npz", "pack": pack} | (dataset or {})
    return DataPipeline(keys, **{"batch_size": 3, "split": {"val": 0}} | groups)


def pieces(loader):
    """The samples as the batches' bounds give them, without the padding."""
    found = []
    for batch in loader:
        sizes = batch["cu_seq_lens_q"].diff().tolist()
        found += [each.tolist() for each in batch["input_ids"].flatten().split(sizes) if each[0]]
    return sorted(found)


def counts(data):
    return data.factory().data.regrouped.reader.counts["train"]


LENGTHS = np.random.default_rng(0).integers(1, 12, 80)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=60))
def test_the_packs_are_those_of_best_fit_decreasing_unless_they_are_fewer(lengths):
    bins = []
    for item in sorted(range(len(lengths)), key=lambda n: -lengths[n]):
        used = [sum(lengths[n] for n in each) for each in bins]
        fitting = [n for n in range(len(bins)) if used[n] + lengths[item] <= 20]
        if fitting:
            bins[max(fitting, key=used.__getitem__)].append(item)
        else:
            bins.append([item])
    order, sizes = best_fit(np.array(lengths), 20)
    found = [each.tolist() for each in np.split(order, sizes.cumsum()[:-1])]
    assert found == sorted(map(sorted, bins)) or len(found) < len(bins)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=60))
def test_swapping_overfills_no_pack_and_leaves_none_empty(lengths):
    filled = np.bincount(_by_swapping(np.array(lengths), 20), lengths)
    assert filled.min() >= 1 and filled.max() <= 20


@pytest.mark.parametrize(("mean", "size"), [(75, 512), (75, 1024), (300, 2048)])
def test_padding_is_under_half_a_percent_on_similar_lengths(mean, size):
    lengths = np.random.default_rng(0).normal(mean, mean / 5, 10_000).astype(int).clip(mean // 2)
    assert 1 - lengths.sum() / (len(best_fit(lengths, size)[1]) * size) < 0.005


@given(st.lists(st.integers(1, 9), min_size=1, max_size=80), st.integers(1, 4))
def test_pools_keep_every_item_and_overfill_no_pack(lengths, pool):
    order, sizes = best_fit(lengths := np.array(lengths), 9, pool)
    assert sorted(order) == list(range(len(lengths))) and sizes.min() >= 1
    assert np.add.reduceat(lengths[order], sizes.cumsum() - sizes).max() <= 9


@pytest.mark.parametrize(("median", "sigma"), [(20, 0.5), (150, 1), (400, 1), (900, 0.8)])
def test_padding_is_under_half_a_percent_on_log_normal_lengths(median, sigma):
    lengths = np.random.default_rng(0).lognormal(np.log(median), sigma, 30_000).astype(int) + 1
    cut = packs.cut_pieces(packs.Pieces(lengths.cumsum() - lengths, lengths), 2048, splits=True)
    assert 1 - lengths.sum() / (len(best_fit(cut.lengths, 2048)[1]) * 2048) < 0.005


@pytest.mark.parametrize("groups", [{}, {"num_workers": 1}, {"batch_sampler": "token_budget"}])
def test_each_split_packs_its_own_samples_whole_and_once(groups):
    samples = save(LENGTHS)
    sizes = {"batch_size": None} if "batch_sampler" in groups else {}
    data = pipeline(split={"val": 0.2, "test": 0.1}, **groups, **sizes)
    for split in ("train", "val", "test"):
        loader = data.loader(split)
        assert pieces(loader) == [samples[row].tolist() for row in data.indices(split)]
        assert len(list(loader)) == len(loader) and len(loader.dataset) == data.info.sizes[split]
    assert data.info.shapes == dict.fromkeys(("input_ids", "labels", "position_ids"), (16,))
    assert len(data.loader("predict").dataset) == 80
    assert pickle.loads(pickle.dumps(data)).info == data.info


def test_a_pack_has_these_values():
    save([3, 0, 2], labels=np.array([1, -100, 3, 4, 5]))
    data = pipeline(7)
    (batch,) = data.loader("train")
    assert {key: torch.as_tensor(value).tolist() for key, value in batch.items()} == {
        "input_ids": [[1, 2, 3, 4, 5, 0, 0]],
        "labels": [[-100, -100, 3, -100, 5, -100, -100]],
        "position_ids": [[0, 1, 2, 0, 1, 0, 1]],
        **{key: [0, 3, 5, 7] for key in ("cu_seq_lens_q", "cu_seq_lens_k")},
        **dict.fromkeys(("max_length_q", "max_length_k"), 3),
        "use_cache": False,
    }
    assert batch["cu_seq_lens_q"].dtype == torch.int32 and batch["labels"].dtype == torch.int64
    groups = data.factory().data.regrouped.reader
    assert groups.tokens.tolist() == [5] and groups.readable(0) == {"rows": "0, 2"}
    assert counts(data)["waste"] == pytest.approx(2 / 7) and counts(data)["empty"] == 1


def test_long_samples_are_split_truncated_or_refused(caplog):
    save([2, 9, 4], labels=np.r_[1, 2, [-100] * 5, 8:16])
    data = pipeline(4, {"overlong": "split"})
    assert pieces(data.loader("train")) == [[1, 2], [7, 8, 9, 10], [11], [12, 13, 14, 15]]
    keys = "split", "truncated", "dropped_tokens", "pieces_without_target"
    keys += "parted_targets", "dropped_targets"
    assert [*map(counts(data).get, keys)] == [1, 0, 4, 1, 4, 0]
    assert "4 tokens to train on are cut off from the start of their conversation" in caplog.text
    data = pipeline(4, {"overlong": "truncate"})
    assert pieces(data.loader("train")) == [[1, 2], [12, 13, 14, 15]]
    assert [*map(counts(data).get, keys)] == [0, 1, 9, 1, 0, 4]
    assert "1 of 3 samples are longer than dataset.pack=4, and lose 9 tokens" in caplog.text
    data = pipeline(7, {"overlong": "truncate"})
    assert pieces(data.loader("train")) == [[1, 2], [3, 4, 5, 6, 7, 8, 9], [12, 13, 14, 15]]
    with pytest.raises(ConfigError, match=r"row 1, with 9 tokens.\nRaise dataset.pack to 9"):
        pipeline(4, {"overlong": "refuse"}).loader("train")


def test_by_default_a_document_is_split_and_an_answer_keeps_its_question():
    save([6, 6], labels=np.r_[1:7, -100, -100, 9:13])
    data = pipeline(4)
    assert pieces(data.loader("train")) == [[1, 2, 3, 4], [5, 6], [7, 8, 9, 10]]
    assert data.factory().data.regrouped.reader.corrected
    assert not pipeline(6).factory().data.regrouped.reader.corrected


def test_no_pack_is_without_a_target():
    save([5, 4, 4], labels=np.r_[1:6, [-100] * 4, 10:14])
    assert pieces(pipeline(4).loader("train")) == [[1, 2, 3, 4], [10, 11, 12, 13]]


def test_truncation_that_leaves_nothing_to_train_on_is_refused():
    save([6], labels=np.r_[[-100] * 5, 6])
    with pytest.raises(ConfigError, match="leaves the train split no token to train on"):
        pipeline(4, {"overlong": "truncate"}).loader("train")


def test_a_resume_on_other_ranks_has_the_remaining_packs():
    samples = save(LENGTHS)
    first = pipeline(batch_size=1)
    done = 2 - len(first.loader("train")) % 2  # so that the ranks need no repeats
    seen = [batch for _, batch in zip(range(done), first.loader("train"))]
    for rank in range(2):
        (again := pipeline(batch_size=1)).load_state_dict(first.state_dict())
        seen += again.loader("train", rank=rank, world_size=2)
    assert pieces(seen) == [sample.tolist() for sample in samples]


@pytest.mark.parametrize("change", [{"pack": 17}, {"split": {"val": 8, "seed": 5}}])
def test_state_is_refused_for_as_many_other_packs(change):
    save([8] * 40)
    first = pipeline(split={"val": 8})
    next(iter(first.loader("train")))
    other = pipeline(**{"split": {"val": 8}} | change)
    assert other.info.sizes == first.info.sizes
    with pytest.raises(StateError, match="split: saved with"):
        other.resume(first.state_dict())


def test_the_packing_that_saved_state_relies_on_stays():
    order, sizes = best_fit(np.arange(14) * 5 % 9 + 1, 10, pool_packs=3)
    assert order.tolist() == [0, 1, 6, 2, 5, 3, 4, 7, 9, 8, 10, 11, 12, 13]
    assert sizes.tolist() == [1, 2, 2, 2, 2, 1, 2, 2]
    order, sizes = best_fit(np.array([4, 3, 3, 4, 3, 3]), 10)  # best fit alone takes three packs
    assert (order.tolist(), sizes.tolist()) == ([0, 1, 2, 3, 4, 5], [3, 3])
    save(np.arange(40) * 7 % 23)
    assert (
        pipeline().state_dict()["train"]["fingerprint"]["split"]
        == "28 rows d7881bbb934c/of 16 tokens 5f8268007f6a"
    )


def test_the_cache_keeps_a_large_packing(monkeypatch):
    save(LENGTHS)
    monkeypatch.setattr(packs, "_CACHED_FROM", 1)
    built = pipeline(dataset={"cache": True}).state_dict()
    assert len(list(cache_folder().glob("entries/*.entry"))) == 1
    assert built["train"] == pipeline().state_dict()["train"]
    monkeypatch.setattr(packs, "best_fit", None)
    assert pipeline(dataset={"cache": True}).state_dict() == built


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"collate": "pad"}, "keeps its samples apart"),
        ({"sampler": {"name": "weighted", "weights": "score"}}, "not a column of the packs"),
        ({"pack": None, "dataset": {"overlong": "refuse"}}, "no effect without dataset.pack"),
        ({"pack": 1}, "from 2 to"),
    ],
)
def test_what_cannot_work_with_packs_is_refused(keys, message):
    save(LENGTHS)
    with pytest.raises(ConfigError, match=message):
        pipeline(**keys).loader("train")


def test_inspect_finds_no_fault_in_packs():
    save(LENGTHS)
    report = inspect_data(pipeline(split={"val": 0.2}).factory())
    assert not report.findings and Path("a.npz").name in report.to_html()


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_real_model_gives_packed_samples_the_logits_and_loss_of_single_ones(attention):
    pytest.importorskip("transformers")
    model = tiny_lm.model(attn_implementation=attention, initializer_range=0.5)
    random = np.random.default_rng(0)
    ids = random.integers(1, 200, LENGTHS[:20].sum())
    labels = np.where(random.random(len(ids)) < 0.3, -100, ids)
    samples = save(LENGTHS[:20], input_ids=ids, labels=labels)
    data = pipeline(24, batch_size=99, sampler="sequential")
    (batch,) = data.loader("train")
    packed, total, targets = model(**batch), 0, 0
    own_labels = np.split(labels, LENGTHS[:20].cumsum())
    for row, logits in enumerate(packed.logits):
        members = data.factory().data.regrouped.dataset.members(row)
        alone = [model(input_ids=torch.tensor(samples[n])[None]).logits[0] for n in members]
        torch.testing.assert_close(
            logits[: sum(map(len, alone))], torch.cat(alone), atol=1e-4, rtol=0
        )
        for member, each in zip(members, alone):
            wanted = torch.tensor(own_labels[member][1:])
            total += torch.nn.functional.cross_entropy(each[:-1], wanted, reduction="sum")
            targets += int((wanted != -100).sum())
    torch.testing.assert_close(packed.loss, total / targets)
    leaking = model(**batch | {"use_cache": True})
    assert not torch.allclose(leaking.logits, packed.logits, atol=0.01)
