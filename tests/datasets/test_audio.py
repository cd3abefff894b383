from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from datamod import DataPipeline
from datamod.collate import Pad
from datamod.errors import ConfigError
from datamod.models import AudioCNN
from tests import samples
from tests.runs import build, predictions, train
from tests.samples import tone, write_csv


def write(name, wave, rate=8000, **arguments):
    (path := Path("clips", name)).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, wave, rate, **arguments)
    return path


def pipeline(on_error="raise", **keys):
    dataset = {"name": "audio_folder", "path": "clips"} | keys
    return DataPipeline(dataset, split={"val": 0}, on_error=on_error, num_workers=0)


def clips(data):
    return [sample["audio"] for sample in data.loader("train").dataset]


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3", "WAV"])
def test_every_format_rate_and_channel_count_gives_the_same_sound(suffix):
    for rate, gains in [(8000, [1]), (16_000, [1.5, 0.5]), (44_100, [1, 1]), (22_050, [1])]:
        write(f"a/{rate}.{suffix}", np.outer(tone(440, 0.25, rate), gains), rate)
    for clip in clips(pipeline(sample_rate=16_000)):
        assert clip.shape == (1, 4000) and clip.dtype == np.float32
        assert np.abs(clip[0] - tone(440, 0.25, 16_000))[800:-800].max() < 0.06


def test_channels_are_kept_where_they_fit_and_clips_are_cut():
    wave = tone(440, 0.5, 8000)
    for name, gains in {"1": [1], "2": [1, -1], "3": [1, 1, -0.5]}.items():
        write(f"a/{name}.wav", np.outer(wave, gains), subtype="FLOAT")
    found = clips(pipeline(channels=2, max_seconds=0.125))
    for clip, gains in zip(found, ([1, 1], [1, -1], [0.5, 0.5]), strict=True):
        np.testing.assert_allclose(clip, np.outer(gains, wave[:1000]), atol=1e-6)


def test_bucketing_decodes_nothing_and_its_lengths_are_exact(monkeypatch):
    keys, reads, read = samples.audio_folder(), [], soundfile.SoundFile.read
    monkeypatch.setattr(
        soundfile.SoundFile, "read", lambda *a, **k: reads.append(1) or read(*a, **k)
    )
    data = build(f"dataset=audio_folder {keys} batch_sampler=bucket batch_sampler.batch_size=6")
    loader = data.train_dataloader()
    batches = list(loader.batch_sampler)
    assert len(reads) <= 1  # a first sample names the fields
    assert data.info.input_shape == (1, None) and data.info.classes == ["a", "b", "c"]
    whole = data.pipeline.factory().data.dataset
    assert whole.lengths.tolist() == [sample["audio"].shape[1] for sample in whole]
    lengths = whole.lengths[data.indices("train")]
    assert sum(lengths[rows].max() * len(rows) for rows in batches) < 1.15 * lengths.sum()
    assert sorted(batch["audio"].shape for batch in loader) == sorted(
        (len(rows), 1, lengths[rows].max()) for rows in batches
    )


def test_a_transforms_result_is_padded_along_time():
    write("a/1.wav", np.zeros(800))
    write("a/2.wav", np.zeros(1600))
    transform = {"train": lambda audio: audio.unfold(1, 80, 80).mT, "field": "audio"}
    dataset = {"name": "audio_folder", "path": "clips"}
    collate = {"name": "pad", "lengths": True}
    data = DataPipeline(dataset, split=0, transform=transform, collate=collate, shuffle=False)
    audio = next(iter(data.loader("train")))["audio"]
    assert audio.values.shape == (2, 1, 80, 20) and audio.lengths.tolist() == [10, 20]


def test_a_manifest_gives_labels_and_columns():
    for n in range(8):
        write(f"{n}.flac", tone(440, 0.1, 8000))
    rows = [(f"clips\\{n}.flac", "xy"[n // 4], "ab"[n % 2]) for n in range(8)]
    write_csv("list.csv", ["file", "speaker", "label"], rows)
    data = build("dataset=audio_folder dataset.path=list.csv split=group split.by=speaker")
    assert data.indices("val").tolist() in ([0, 1, 2, 3], [4, 5, 6, 7])
    assert next(iter(data.val_dataloader()))["label"].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("cache", [False, True])
def test_bad_headers_are_named_or_left_out(cache):
    write("a/1.wav", np.outer(tone(440, 0.1, 8000), [1, -1]))
    write("a/2.wav", np.zeros(0))
    Path("clips/a/3.flac").write_text("no sound")
    Path("clips/a/4.m4a").touch()
    with pytest.raises(ConfigError, match=r"2\.wav: it is empty"):
        pipeline(cache=cache).loader("train")
    data = pipeline("skip", cache=cache, channels=2)
    (clip,) = clips(data)
    assert (clip == soundfile.read("clips/a/1.wav", dtype="float32")[0].T).all()
    notes = " ".join(data.factory().data.notes)
    assert "2 clips that cannot be read: a/2.wav, a/3.flac" in notes and "1 .m4a" in notes
    with pytest.raises(ConfigError, match="Prediction needs every clip"):
        data.loader("predict")


def test_damaged_and_endless_clips_are_refused():
    path = write("a/1.flac", np.random.default_rng(0).uniform(-1, 1, 20_000))
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(ConfigError, match=r"Cannot read the clip .*1\.flac"):
        clips(pipeline())
    path.unlink()
    write("a/1.wav", np.array([0, np.nan]), subtype="FLOAT")
    with pytest.raises(ConfigError, match="NaN"):
        clips(pipeline())
    write("a/1.wav", np.zeros(100_000), rate=1)
    with pytest.raises(ConfigError, match=r"(?s)lasts 100,000 s.*max_seconds"):
        pipeline(sample_rate=16_000).loader("train")


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3", "aiff", "au", "w64", "sph"])
def test_a_file_that_is_cut_short_is_named(suffix):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 30_000)
    path = write(f"a/1.{suffix}", noise, format="NIST" if suffix == "sph" else None)
    assert clips(pipeline())[0].shape == (1, 30_000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(ConfigError, match=rf"Cannot read the clip .*1\.{suffix}"):
        clips(pipeline())
    path.write_bytes(b"")
    with pytest.raises(ConfigError, match="it is empty"):
        clips(pipeline())


def test_a_wav_that_was_written_to_a_pipe_is_whole():
    path = write("a/1.wav", np.zeros(800))
    content = bytearray(path.read_bytes())
    content[4:8] = content[40:44] = b"\xff" * 4
    path.write_bytes(content)
    assert clips(pipeline())[0].shape == (1, 800)


def test_the_cache_skips_a_clip_that_is_damaged_after_its_header():
    write("a/1.wav", np.array([0, np.nan]), subtype="FLOAT")
    write("a/2.wav", np.zeros(5))
    (batch,) = pipeline("skip", cache=True).loader("train")
    assert batch["audio"].shape == (1, 1, 5)


RAMP = np.arange(24_000, dtype=np.float32) / 24_000


def spans_of(columns, rows, **keys):
    write("long.wav", RAMP, subtype="FLOAT")
    write_csv("clips/m.csv", ["file", "label", *columns], [("long.wav", "a", *row) for row in rows])
    data = pipeline(path="clips/m.csv", **keys)
    found = [(round(float(clip[0, 0]) * 24_000), clip.shape[1]) for clip in clips(data)]
    assert [length for _, length in found] == data.factory().data.dataset.lengths.tolist()
    return found


@pytest.mark.parametrize(
    ("columns", "rows", "keys"),
    [
        (["offset", "duration"], [(0.5, 1), (2, "")], {}),
        (["offset", "duration"], [(0.5, 1), (2, 1.01)], {"cache": True}),
        (["Start Time", "End Time"], [(0.5, 1.5), (2, 3)], {}),
        (["Begin Time (s)", "End Time (s)"], [(0.5, 1.5), (2, 3)], {}),
        (["Start [ms]", "End [ms]"], [(500, 1500), (2000, 3000)], {}),
        (["onset", "offset"], [(0.5, 1.5), (2, 3)], {}),
        (["start_ms", "end_ms"], [(500, 1500), (2000, 3000)], {}),
        (["start_sample", "end_sample"], [(4000, 12_000), (16_000, 24_000)], {}),
        (["duration", "start", "stop"], [(1, 4000, 12_000), (1, 16_000, 24_000)], {}),
        (["a", "b"], [(0.5, 1.5), (2, 3)], {"start": "a", "end": "b"}),
    ],
)
def test_a_manifests_times_choose_a_part_of_a_recording(columns, rows, keys):
    assert spans_of(columns, rows, **keys) == [(4000, 8000), (16_000, 8000)]


def test_times_that_only_describe_a_file_leave_it_whole_and_unclear_ones_are_refused():
    whole = [(0, 24_000)]
    assert spans_of(["start", "end"], [(58.5, 61.5)]) == spans_of(["duration"], [(2.9,)]) == whole
    assert spans_of(["start", "end"], [(58.5, 60)], start="none") == whole
    with pytest.raises(ConfigError, match=r"start=58\.5 and end=60, which is no part of its file"):
        spans_of(["start", "end"], [(58.5, 60)])
    with pytest.raises(ConfigError, match=r"Set dataset\.duration=duration to cut"):
        spans_of(["duration"], [(0.5,)])
    assert spans_of(["duration"], [(0.5,)], duration="duration") == [(0, 4000)]


def test_the_model_takes_no_notice_of_padding():
    waves = [torch.randn(1, length) for length in (30, 700, 3000)]
    model = AudioCNN(3).eval()
    alone = torch.cat([model(wave[None]) for wave in waves])
    torch.testing.assert_close(model(Pad(axis=-1, mask=True)(waves)), alone)


@pytest.mark.slow
def test_new_clips_are_predicted_at_the_rate_of_training():
    keys = "batch_sampler=bucket batch_sampler.batch_size=8 loader.batch_size=null"
    metrics = train(f"dataset=audio_folder {samples.audio_folder()} {keys} trainer.max_epochs=6")
    assert metrics["val/acc"] == 1
    soundfile.write("new.wav", tone(630, 0.3, 32_000), 32_000)
    assert [line["prediction"] for line in predictions("dataset.path=new.wav")] == ["b"]
    with pytest.raises(ConfigError, match="trained with 16000"):
        predictions("dataset.sample_rate=8000")
