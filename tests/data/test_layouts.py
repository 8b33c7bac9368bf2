"""Datasets as they are downloaded. Whatever the layout, the same pixels get the same scores."""

import json
import random
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pillow_heif import register_heif_opener

from cycletrain.data import locations
from cycletrain.data.rules import find_rules
from cycletrain.images.resize import bicubic_down
from tests.support import assert_same_weights, cycletrain, photo, refusal, save_image, succeed, tiny, train

NAMES = ("astronaut", "chelsea", "coffee")


@cache
def scenes(scale=1):
    hr = [photo(name)[100:196, 120:216] for name in NAMES]
    return hr if scale == 1 else [bicubic_down(each, scale) for each in hr]


def put(pattern, images):
    for number, image in enumerate(images):
        save_image(Path(pattern.format(number)), image)


def scored(*words):
    """The sorted PSNRs, and what was said."""
    outcome = succeed("evaluate", "bicubic", *words, "--scale=4", "--json")
    return sorted(each["psnr"] for each in json.loads(outcome.out)["images"].values()), outcome.err


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def plain():
    put("plain/{}.png", scenes())
    return scored("plain")[0]


@pytest.mark.parametrize(
    ("hr", "lr", "rule"),
    [
        ("hr/sony_{}_x4", "lr/sony_{}_x1", "*_x4 with *_x1"),
        ("hr/080{}", "lr/080{}x4d", "* with *x4d"),
        ("hr/baby{}", "lr/baby{}_bicLRx4", "* with *_bicLRx4"),
        ("hr/HR_{}", "lr/LR_{}", "HR_* with LR_*"),
        ("hr/a{0}_gt_b{0}", "lr/a{0}_in_b{0}", "*_gt_* with *_in_*"),
        ("hr/00{}/00000000", "lr/00{}/00000000", "* with *,"),
        ("hr/00001/000{}/im4", "lr/X4/00001/000{}/im4x4", "* with *x4"),
        ("hr/0{}", "lr/X4/0{}x4", "* with *x4"),
    ],
)
def test_the_rule_is_inferred_and_shown(plain, hr, lr, rule):
    put(f"{hr}.png", scenes())
    put(f"{lr}.png", scenes(4))
    scores, said = scored("hr", "--lr", "lr")
    assert scores == plain
    assert rule in said and f"{hr.format(0)}.png with {lr.format(0)}.png" in said and "warning" not in said


@pytest.mark.parametrize(
    ("hr", "lr", "others"),
    [
        ("Canon_{}_HR", "Canon_{}_LR4", {"Canon_{}_LR2": 2, "Canon_{}_LR3": 3}),
        ("img_00{}_SRF_4_HR", "img_00{}_SRF_4_LR", {"img_00{}_SRF_4_bicubic": 1, "img_00{}_SRF_4_SRCNN": 1}),
        ("sony_{}_x4", "sony_{}_x1", {}),
        ("000{}", "000{}x4", {}),
        ("HR/a{}", "LR_x4/a{}", {"LR_x2/a{}": 2}),
        ("GTmod12/i{}", "LRbicx4/i{}", {"LRbicx2/i{}": 2, "LRbicx3/i{}": 3}),
        ("DIV2K_valid_HR/080{}", "DIV2K_valid_LR_bicubic/X4/080{}x4", {}),
    ],
)
def test_both_sides_in_one_place(plain, hr, lr, others):
    put(f"set/{hr}.png", scenes())
    put(f"set/{lr}.png", scenes(4))
    for pattern, scale in others.items():
        put(f"set/{pattern}.png", [each // 2 for each in scenes(scale)])
    assert scored("set", "--lr", "set")[0] == plain
    scores, said = scored("set")
    assert scores == plain and "warning: Left out of set: LR and other versions" in said


@pytest.mark.parametrize(
    ("hr", "others"),
    [
        ([f"{n}/Canon_00{{}}_HR" for n in (2, 3, 4)], {f"{n}/Canon_00{{}}_LR{n}": 1 for n in (2, 3, 4)}),
        (
            ["train_HR/000{}", "valid_HR/080{}"],
            {f"train_LR_{k}/X{n}/000{{}}x{n}": n for k in ("bicubic", "wild") for n in (2, 3, 4)},
        ),
        (["GTmod12/i{}"], {f"LRbicx{n}/i{{}}": n for n in (2, 3, 4)}),
        (["000{}_S6_L/GT_SRGB_010"], {"000{}_S6_L/NOISY_SRGB_010": 1}),
        (["000{}_L", "000{}_R"], {}),
        (["high/{}", "low/{}"], {}),
    ],
)
def test_a_whole_download_gives_all_its_hr_and_nothing_else(hr, others):
    for pattern, scale in (dict.fromkeys(hr, 1) | others).items():
        put(f"set/{pattern}.png", scenes(scale))
    found = json.loads(succeed("evaluate", "bicubic", "set", "--scale=4", "--json").out)["images"]
    assert sorted(found) == sorted(pattern.format(number) for pattern in hr for number in range(3))


def test_a_file_is_never_its_own_partner_in_silence():
    put("set/{}_A.png", scenes())
    assert "its own partner" in succeed("evaluate", "bicubic", "set", "--lr", "set", "--scale=1").err


def test_two_rules_are_refused_and_a_glob_chooses(plain):
    put("hr/000{}.png", scenes())
    put("lr/000{}x4d.png", scenes(4))
    put("lr/000{}x4m.png", [each // 2 for each in scenes(4)])
    message = refusal("evaluate", "bicubic", "hr", "--lr", "lr", "--scale=4")
    assert "Two rules" in message and "*x4d" in message and "*x4m" in message
    assert scored("hr", "--lr", "lr/*x4d.*")[0] == plain


def test_a_missing_partner_is_named_under_an_inferred_rule():
    put("hr/a{}_x4.png", scenes())
    put("lr/a{}_x1.png", scenes(4)[:2])
    assert "hr/a2_x4.png has no LR partner" in refusal("evaluate", "bicubic", "hr", "--lr", "lr", "--scale=4")


@given(st.integers(0, 10**6), st.sampled_from(["{}", "{:04}", "img_{:03}", "clip{0}/im{0}"]), st.data())
def test_any_affixes_are_found(seed, stem, data):
    affixes = st.tuples(st.sampled_from(["", "hr_", "big-", "A/"]), st.sampled_from(["", "_HR", "x4", "_in"]))
    (a, b), (c, d) = data.draw(affixes), data.draw(affixes)
    numbers = random.Random(seed).sample(range(1, 300), 12)
    truth = {f"{a}{stem.format(n)}{b}": f"{c}{stem.format(n)}{d}" for n in numbers}
    rules = find_rules(sorted(truth), sorted(truth.values()), lambda _, name: name in truth.values())
    assert next(iter(rules.values())) == truth


def test_what_is_left_out_is_said(plain, here):
    put("stray/00{}/a.png", scenes())
    put("stray/cover.png", scenes()[:1])
    Image.fromarray(scenes()[0]).save(here / "stray/moving.gif")
    (here / "stray/README.md").touch()
    scores, said = scored("stray")
    assert len(scores) == 1
    assert "000, 001, 002" in said and "'stray/**'" in said and "moving.gif" in said and "README" not in said
    assert len(scored("stray/**")[0]) == 4
    assert scored("stray/0*")[0] == scored("stray/**/a.png")[0] == plain


def test_phones_formats_count_unless_an_older_one_has_the_stem(plain, here):
    register_heif_opener()
    put("phone/{}.png", scenes()[:1])
    for name, image in zip(("0.heic", "1.avif", "2.HEIC"), scenes(), strict=True):
        Image.fromarray(image).save(here / "phone" / name, quality=100, subsampling="4:4:4")
    assert scored("phone")[0] == pytest.approx(plain, abs=0.1)


def test_an_archive_is_read_in_place_and_trains_the_same(plain, here):
    put("lr/{}.png", scenes(4))
    with zipfile.ZipFile("set[1].zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for side, folder in (("HR", "plain"), ("LR", "lr")):
            for file in (here / folder).iterdir():
                archive.write(file, f"Set/{side}/{file.name}")
        archive.writestr("__MACOSX/Set/HR/._0.png", b"\0\5\26\7")
        archive.writestr("Set/readme.txt", "")
    for words in (
        ["set[1].zip"],
        ["set[1].zip/Set/HR"],
        ["set[1].zip/**/HR/*.png", "--lr", "set[1].zip/Set/LR"],
    ):
        assert scored(*words)[0] == plain
    cached = "data.memory_gb=0", "data.cache_dir=cache"
    assert_same_weights(train(here / "a", "set[1].zip/Set/HR", *cached), train(here / "b", "pl*n/*.png"))


@pytest.mark.parametrize(
    ("text", "partners"),
    [
        ("\ufeff# made by hand\r\nhr\\a 0.png\r\n\r\n./hr/a 1.png \r\nhr/a 2.png", None),
        ("hr/a 0.png (96,96,3)\nhr/a 1.png (96, 96, 3) 1\nhr/a 2.png (96,96,3)\n", "lr"),
        ("hr 3 (96,96,3)\n", None),
        ("hr/a 0.png, lr/a 0.png\nhr/a 1.png, lr/a 1.png\nhr/a 2.png,lr/a 2.png\n", "meta_info.txt"),
    ],
)
def test_a_list_file(plain, here, text, partners):
    put("hr/a {}.png", scenes())
    put("lr/a {}.png", scenes(4) * 2 if partners == "lr" else scenes(4))
    (here / "meta_info.txt").write_bytes(text.encode())
    assert scored("meta_info.txt", *(["--lr", partners] if partners else []))[0] == plain


def test_a_list_that_cannot_be_followed(here):
    for content, words in (
        (b"gone.png", "put it beside the images"),
        ("a.png".encode("utf-16"), "not UTF-8"),
    ):
        (here / "list.txt").write_bytes(content)
        assert words in refusal("evaluate", "bicubic", "list.txt", "--scale=4")


def test_lr_that_is_rounded_up_or_of_another_size(plain):
    put("hr/{}.png", [np.pad(each, [(0, 1), (0, 3), (0, 0)], "edge") for each in scenes()])
    put("up/{}.png", [np.pad(each, [(0, 1), (0, 1), (0, 0)], "edge") for each in scenes(4)])
    scores, said = scored("hr", "--lr", "up")
    assert scores == plain and "extra last row or column" in said
    put("same/{}.png", scenes())
    put("half/{}.png", scenes(2))
    for lr, words in (
        ("same", "stored at HR's size: set scale=1"),
        ("half", "scale=2"),
        ("plain", "its own partner"),
    ):
        assert words in refusal("evaluate", "bicubic", "plain", "--lr", lr, "--scale=4")


def test_unrelated_pairs_and_lists_in_another_order(here):
    for name, flip in (("a", 1), ("b", -1)):
        put(f"lr_{name}/{{}}.png", [each[::flip] for each in scenes(4)[::flip][:2]])
        put(f"hr_{name}/{{}}.png", [each[::flip] for each in scenes()[::flip][:2]])
    assert "2 of the 2 pairs do not match" in refusal("evaluate", "bicubic", "hr_a", "--lr=lr_b", "--scale=4")
    assert "in the same order" in refusal(*tiny(here / "run", "[hr_a,hr_b]", "data.lr=[lr_b,lr_a]"))
    assert "do not match" not in succeed(*tiny(here / "run", "[hr_a,hr_b]", "data.lr=[lr_a,lr_b]")).err
    assert "2 of the 2 pairs of" in refusal(*tiny(here / "other", "hr_a", "data.lr=lr_b"))


def test_a_pair_of_different_scenes_is_not_trained_on(here):
    put("hr/{}.png", scenes())
    put("lr/{}.png", [scenes(4)[0][::-1], *scenes(4)[1:]])
    said = succeed(*tiny(here / "run", "hr", "data.lr=lr")).err
    assert "lr/0.png. They are left out." in said and "Training on 1 images" in said


def test_no_copy_of_a_held_out_image_is_trained_on(plain, here):
    said = succeed(*tiny(here / "twice", "[plain,plain]")).err
    assert "Training on 4 images, validating on 0" in said and "more than once" in said
    assert "also trained on" not in said
    Image.fromarray(scenes()[1]).save(here / "again.jpg", quality=95)
    said = succeed(*tiny(here / "leak", "plain", "data.val_hr=*.jpg")).err
    assert "because they show a validation scene (1): 1" in said and "Training on 2 images" in said
    said = succeed(*tiny(here / "same", "plain", "data.val_hr=plain")).err
    assert "3 of the validation images are also trained on" in said


def test_twelve_bits_in_sixteen(here):
    for folder, factor in (("dark", 16), ("full", 256)):
        (here / folder).mkdir()
        Image.fromarray(scenes()[0][..., 0].astype(np.uint16) * factor).save(here / folder / "a.png")
    for said in (refusal("evaluate", "bicubic", "dark", "--scale=4"), refusal(*tiny(here / "run", "dark"))):
        assert "Only 12 of 16 bits" in said and "multiply them by 16" in said
    assert "bits" not in scored("full")[1]
    assert "Only 12 of 16 bits" in succeed("upscale", "bicubic", "dark", "out", "--scale=2").err


def test_basic_reading_takes_lr_files_and_no_avif(here):
    put("set/{}_HR.png", scenes())
    put("set/{}_LR.png", scenes(2))
    Image.fromarray(scenes()[0]).save(here / "set/phone.avif")
    basic = ("data.read=basic", "data.hold_out=files", "data.strict=false")
    assert "Training on 5 images" in succeed(*tiny(here / "old", "set", *basic)).err
    assert "Training on 5 images" in succeed("train", "resume=old", "steps=5").err
    assert "Training on 3 images" in succeed(*tiny(here / "new", "set")).err


def test_limits(here, monkeypatch, photos):
    def refused(place):
        return refusal("evaluate", "bicubic", place, "--scale=4")

    put("deep/" + "d/" * 18 + "a.png", scenes()[:1])
    assert "more than 16 deep" in refused("deep")
    with zipfile.ZipFile("bomb.zip", "w") as archive:
        archive.writestr("a.png", b"0")
        archive.filelist[0].file_size = 3 * 10**9
    assert "unpacks to 3.0 GB" in refused("bomb.zip")
    (here / "cut.zip").write_bytes((here / "bomb.zip").read_bytes()[:40])
    assert "downloaded whole" in refused("cut.zip")
    assert "matches nothing" in refused("*.png")
    assert "The largest allows patch_size=" in refusal(*tiny(here / "run", photos, "patch_size=5000"))
    put("loop/a/{}.png", scenes())
    put("loop/b/{}.png", scenes())
    (here / "loop/a/back").symlink_to(here / "loop")
    assert cycletrain("evaluate", "bicubic", "loop", "--scale=4").out.count("\n") == 8
    monkeypatch.setattr(locations, "MOST_FILES", 4)
    assert "more than 4 files" in refused("loop")
