"""No pixel of a held-out image is trained on, in any version, and a pair's two sides mean the same."""

import io
import itertools
import json

import imagecodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageDraw

from cycletrain.config.settings import check_settings
from cycletrain.data.folders import find_dataset
from cycletrain.data.scenes import Scenes
from cycletrain.data.survey import survey
from cycletrain.training.api import request_of
from cycletrain.training.build.sources import read_sources
from tests.gpu.support import LEAN
from tests.support import cycletrain, photo, refusal, succeed, tiny

NAMES = ("astronaut", "camera", "chelsea", "coffee", "coins", "rocket")


def picture(name):
    return Image.fromarray(photo(name)[40:296, 100:356]).convert("RGB")


def tiles(name, label, side=128, step=64):
    corners = itertools.product(range(0, 257 - side, step), repeat=2)
    return {label(at): picture(name).crop((x, y, x + side, y + side)) for at, (y, x) in enumerate(corners)}


VERSIONS = {
    "turned": lambda name: {f"{name}-{turn}.png": picture(name).transpose(turn) for turn in (0, 2, 5)},
    "resaved": lambda name: {f"{name}-a.png": picture(name), f"{name}-b.jpg": picture(name).convert("L")},
    "resized": lambda name: {f"{name}-{side}.png": picture(name).resize((side, side)) for side in (256, 90)},
    "cropped": lambda name: {
        f"{name}-a.png": picture(name),
        f"{name}-b.jpg": picture(name).crop((31, 17, 200, 190)),
    },
    "overlapping": lambda name: tiles(name, lambda at: f"{name}-{at}.png"),
    "lossy": lambda name: tiles(name, lambda at: f"{name}-{at}.jpg", 160, 47),
    "abutting": lambda name: tiles(name, lambda at: f"{name}-0_s{at + 1:03}.png", 64, 64),
}


def save(folder, images):
    folder.mkdir(exist_ok=True)
    for name, image in images.items():
        image.save(folder / name, quality=90)
    return folder


def folder_of(folder, kind, names=NAMES):
    return save(folder, {file: image for name in names for file, image in VERSIONS[kind](name).items()})


def sources(*words, kind="pairs"):
    request = request_of([*map(str, words), "scale=2", "patch_size=12"], None)
    return read_sources(check_settings(request.resolved({})), kind)


def scenes_in(images):
    return {image.name.partition("-")[0] for image in images}


@pytest.mark.parametrize("kind", VERSIONS)
def test_a_held_out_scene_leaves_training_whole_and_the_others_stay(tmp_path, kind):
    folder = folder_of(tmp_path / "hr", kind)
    found = sources(f"data.hr={folder}")
    (held,) = scenes_in(found.validation)
    assert sorted(image.name for image in found.hr) == sorted(
        path.stem for path in folder.iterdir() if not path.name.startswith(held)
    )
    outcome = cycletrain("inspect", folder, "--json", "--output", tmp_path / "sheet.png")
    groups = json.loads(outcome.out)["near_duplicates"]
    assert (outcome.status, [len(group) for group in groups]) == (
        1,
        [len(VERSIONS[kind]("coins"))] * len(NAMES),
    )


def test_holding_out_copies_keeps_the_rest_of_the_scene(tmp_path):
    found = sources(f"data.hr={folder_of(tmp_path, 'turned')}", "data.hold_out=copies")
    assert (len(found.hr), len(found.validation)) == (17, 1)


def test_the_users_validation_scenes_leave_training_and_the_extra_images(tmp_path):
    hr, extra = folder_of(tmp_path / "hr", "overlapping", NAMES[:3]), folder_of(tmp_path / "extra", "turned")
    validation = save(tmp_path / "val", {"whole.png": picture("camera")})
    found = sources(f"data.hr={hr}", f"data.extra_hr={extra}", f"data.val_hr={validation}", kind="few_pairs")
    assert (scenes_in(found.hr), scenes_in(found.extra_hr)) == (
        {"astronaut", "chelsea"},
        set(NAMES) - {"camera"},
    )


def test_of_one_photos_tiles_none_that_overlaps_the_held_out_one_is_trained_on(tmp_path):
    found = sources(f"data.hr={save(tmp_path, tiles('astronaut', lambda at: f'{at:02}.png', 96, 40))}")
    held, kept = ([divmod(int(image.name), 5) for image in side] for side in (found.validation, found.hr))
    assert kept and held
    # Two steps apart, they share a strip of 16 pixels, which is too narrow to be known.
    assert all(max(abs(y - v), abs(x - u)) >= 2 for y, x in held for v, u in kept)


def test_of_one_photos_versions_one_is_kept_and_a_strip_of_it_held_out(tmp_path):
    found = sources(f"data.hr={folder_of(tmp_path, 'turned', NAMES[:1])}")
    ((trained,), (held,)) = found.hr, found.validation
    assert (trained.name, trained.size[0] + held.size[0]) == (held.name, 256)


def test_a_watermark_and_blank_tiles_join_no_scenes(tmp_path):
    images = {f"{name}.png": picture(name) for name in NAMES}
    for image in images.values():
        ImageDraw.Draw(image).rectangle((100, 200, 255, 255), "black")
        ImageDraw.Draw(image).text((110, 210), "(c) Studio 7", "white", font_size=26)
    images |= {f"{name}_s001.png": Image.new("RGB", (64, 64)) for name in NAMES}
    found = find_dataset(save(tmp_path, images), None, 1).sources
    scenes = Scenes(found, survey(found, []))
    assert {len(scenes.scene_of(image, 100)) for image in found} == {2}


@settings(max_examples=15)
@given(name=st.sampled_from(NAMES), corner=st.tuples(*[st.integers(0, 96)] * 2), turn=st.integers(0, 6))
def test_a_turned_crop_is_found_in_its_own_photo_and_in_no_other(tmp_path_factory, name, corner, turn):
    crop = picture(name).crop((*corner, corner[0] + 160, corner[1] + 160)).transpose(turn)
    folder = save(tmp_path_factory.mktemp("crop"), {"0.png": crop} | {f"{n}.png": picture(n) for n in NAMES})
    found = find_dataset(folder, None, 1).sources
    assert [image.name for image in Scenes(found, survey(found, [])).sharing_pixels_with(found[0])] == [name]


ADOBE = imagecodecs.cms_profile("adobergb")
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def in_adobe(image):
    return ImageCms.profileToProfile(image, io.BytesIO(SRGB), io.BytesIO(ADOBE))


def save_as(path, image, how):
    path.parent.mkdir(exist_ok=True)
    if isinstance(how, int):
        path.write_bytes(imagecodecs.png_encode(np.asarray(image).astype(np.uint16) * how))
    else:
        converted = in_adobe(image) if "adobe" in how else image
        converted.save(path, icc_profile={"adobe": ADOBE, "srgb": SRGB}.get(how))


def save_pairs(folder, hr, lr):
    for name in ("astronaut", "chelsea", "coffee"):
        save_as(folder / f"hr/{name}.png", picture(name), hr)
        save_as(folder / f"lr/{name}.png", picture(name).resize((128, 128)), lr)
    return folder / "hr", folder / "lr"


@pytest.mark.parametrize(
    ("hr", "lr", "cause"),
    [
        ("adobe", "plain", "different colour profiles"),
        ("srgb", "adobe", "different colour profiles"),
        (257, 64, "14 of 16 bits are used in"),
        (16, "plain", "Multiply them by 16"),
    ],
)
def test_sides_that_mean_other_things_by_their_numbers_are_refused(tmp_path, hr, lr, cause):
    hr, lr = save_pairs(tmp_path, hr, lr)
    assert cause in refusal("evaluate", "bicubic", hr, "--lr", lr, "--scale", 2)
    assert cause in refusal(*tiny(tmp_path / "run", hr, *LEAN, f"data.lr={lr}"))
    assert cause in cycletrain("inspect", hr, lr, "--output", tmp_path / "sheet.png").out


@pytest.mark.parametrize(
    ("hr", "lr"),
    [("srgb", "plain"), ("adobe", "adobe"), ("adobe", "adobe, its profile dropped"), (257, "plain")],
)
def test_sides_that_agree_score_as_clean_files_do(tmp_path, hr, lr):
    def psnr(folder, *hows):
        folder.mkdir()
        hr, lr = save_pairs(folder, *hows)
        return json.loads(succeed("evaluate", "bicubic", hr, "--lr", lr, "--scale", 2, "--json").out)["psnr"]

    assert psnr(tmp_path / "odd", hr, lr) == pytest.approx(
        psnr(tmp_path / "clean", "plain", "plain"), abs=0.5
    )


def test_a_list_of_pairs_is_never_taken_for_its_hr_alone(tmp_path, photos):
    hr, _ = save_pairs(tmp_path, "plain", "plain")
    pairs = tmp_path / "pairs.txt"
    pairs.write_text("".join(f"hr/{path.name}, lr/{path.name}\n" for path in hr.iterdir()))
    assert f"add data.lr={pairs}" in refusal(*tiny(tmp_path / "run", pairs, *LEAN))
    assert f"add data.val_lr={pairs}" in refusal(
        *tiny(tmp_path / "run", photos, *LEAN, f"data.val_hr={pairs}")
    )
    assert f"add --lr {pairs}" in refusal("evaluate", "bicubic", pairs, "--scale", 2)
    assert "lists pairs" in refusal("inspect", pairs)
    succeed(*tiny(tmp_path / "run", pairs, *LEAN, f"data.lr={pairs}"))
