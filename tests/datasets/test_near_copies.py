import json

import numpy as np
import pytest
from PIL import Image, ImageOps

from datamod.datasets.images.decoding import grey_square
from datamod.datasets.similar import images
from datamod.datasets.similar.images import cluster_images, thumbnail
from datamod.datasets.similar.texts import cluster_texts, word_runs
from tests.near_copies import picture, pictures, reworded, text, texts

PAIRED = (np.arange(40) // 2 * 2).tolist()


def of_images(some):
    return cluster_images(np.stack(list(map(thumbnail, some))))


def of_texts(some):
    return cluster_texts(word_runs(some))


def test_edited_images_join_their_originals_and_no_other():
    assert of_images(pictures()).codes.tolist() == PAIRED


def test_a_shared_frame_makes_no_copies():
    framed = [
        ImageOps.pad(picture(seed).point(lambda v: 150 + v // 6), (64, 64)) for seed in range(20)
    ]
    assert of_images(framed).codes.tolist() == list(range(20))


def test_look_alikes_are_not_joined_but_their_copies_are():
    alike = [Image.blend(picture(99), picture(seed), 0.15) for seed in range(20)]
    assert of_images(alike[:2]).codes.tolist() == [0, 0]
    assert of_images([*alike, ImageOps.mirror(alike[3])]).codes.tolist() == [*range(20), 3]


def test_flat_images_join_only_equal_ones():
    ramp = np.tile(np.arange(64, dtype=np.uint8), (64, 1))
    flat = [Image.fromarray(each) for each in (ramp * 0, ramp * 0, ramp * 0 + 9, ramp, ramp * 3)]
    found = of_images(flat)
    assert found.codes.tolist() == [0, 0, 2, 3, 4]
    assert not found.is_telling.any()


def test_a_huge_cluster_takes_few_comparisons(monkeypatch):
    compared, search = [], images.near_pairs

    def counting(signatures, size, may_be_near, are_near):
        def counted(ones, others):
            compared.append(len(ones))
            return are_near(ones, others)

        return search(signatures, size, may_be_near, counted)

    monkeypatch.setattr(images, "near_pairs", counting)
    noise = np.random.default_rng(0).integers(12, size=(1000, 16, 16), dtype=np.uint16)
    assert not cluster_images(thumbnail(picture(0)) + noise).codes.any()
    assert sum(compared) < 20 * 1000


def test_files_are_compared_upright_and_at_any_depth():
    exif = Image.Exif()
    exif[274] = 6
    large = picture(0, (515, 387))
    large.save("plain.png")
    large.transpose(Image.Transpose.ROTATE_90).save("turned.jpg", exif=exif)
    Image.fromarray(np.asarray(large.convert("L")).astype(np.uint16) * 9).save("deep.png")
    read = [grey_square(name, 32) for name in ("plain.png", "turned.jpg", "deep.png")]
    assert not of_images(read).codes.any()


@pytest.mark.parametrize("prompt", ["", text(99, 300)])
def test_edited_texts_join_their_originals_whatever_all_share(prompt):
    assert of_texts([f"{prompt} {each}" for each in texts()]).codes.tolist() == PAIRED


def test_a_text_that_is_often_repeated_is_no_boilerplate():
    assert not of_texts([text(0)] * 100 + [reworded(text(0))]).codes.any()


@pytest.mark.parametrize("prompt", ["", text(99, 300)])
@pytest.mark.parametrize("count", [12, 70])
def test_a_text_in_many_versions_is_no_boilerplate(prompt, count):
    words = text(0, 80).split()
    versions = [" ".join([*words[:n], f"edit{n}", *words[n + 1 :]]) for n in range(count)]
    some = [f"{prompt} {each}" for each in [*map(text, range(1, 41)), *versions]]
    assert of_texts(some).codes.tolist() == [*range(40), *[40] * count]


def test_short_texts_join_only_those_with_the_same_words():
    found = of_texts(["Yes, sir!", "yes sir", "sir yes", "yes sir no", "", None])
    assert found.codes.tolist() == [0, 0, 2, 3, 4, 4]
    assert not found.is_telling.any()


def test_ids_of_letters_join_only_their_copies():
    rows = list(np.random.default_rng(0).integers(4, size=(6, 500)))
    copy = rows[0].copy()
    copy[::100] = 0
    assert of_texts([*rows, copy]).codes.tolist() == [*range(6), 0]


def test_a_rare_system_prompt_does_not_count():
    chats = [
        [{"role": "system", "content": text(99, 300)}, {"role": "user", "content": text(seed)}]
        for seed in (0, 1)
    ]
    assert of_texts([*chats, json.dumps(chats[1]), text(0)]).codes.tolist() == [0, 1, 1, 0]
