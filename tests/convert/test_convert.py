import math

import pytest
import yaml
from omegaconf import OmegaConf

from tests.convert.support import convert, edsr, esrgan, merged, real_esrgan, redux
from tests.support import ROOT, metrics, refusal, succeed


@pytest.fixture(scope="module")
def pairs(tmp_path_factory, photos):
    lr = tmp_path_factory.mktemp("pairs") / "lr"
    succeed("downscale", "bicubic", photos, lr, "--scale", 4)
    return photos, lr


def written(folder):
    return (folder / "experiment/mine.yaml").read_text()


def converted(folder, options, status=0):
    outcome = convert(folder, options)
    assert outcome.status == status, outcome
    return OmegaConf.to_container(OmegaConf.create(written(folder)), resolve=True)


def trained(folder, options, *overrides):
    converted(folder, options)
    succeed("train", "--config-dir", folder, "experiment=mine", f"run_dir={folder / 'run'}", *overrides)
    return metrics(folder / "run")


def test_a_converted_run_follows_the_schedule_and_scores_each_set(tmp_path, pairs):
    val = {"type": "PairedImageDataset", "dataroot_gt": str(pairs[0]), "dataroot_lq": str(pairs[1])}
    options = merged(
        edsr(*pairs),
        datasets={"val": val | {"name": "Set5"}, "val_2": val | {"name": "Urban 100"}},
        train={"warmup_iter": 2, "scheduler": {"milestones": [3]}},
        val={"val_freq": 4.0, "metrics": {"psnr": {"type": "calculate_psnr", "crop_border": 4}}},
        logger={"save_checkpoint_freq": 2},
    )
    demo = ("data.hr=null", "data.lr=null")  # The validation photos may not also be trained on.
    rows = trained(tmp_path, options, *demo)
    rates = [row["generator/learning_rate"] for row in rows if "generator/learning_rate" in row]
    assert rates == pytest.approx([5e-5, 1e-4, 1e-4, 5e-5])
    assert rows[-1]["val/Urban_100/psnr"] == pytest.approx(rows[-1]["val/psnr"], abs=1e-3)
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["monitor"] == "val/rgb_psnr"
    assert (tmp_path / "run/snapshots/2").is_dir()


def test_a_file_of_trainner_redux_trains_with_every_loss(tmp_path, pairs):
    row = trained(tmp_path, redux(*pairs))[0]
    assert all(row[f"generator/{name}"] > 0 for name in ("pixel", "ms_ssim", "focal_frequency", "color"))
    assert math.isfinite(row["generator/ldl"])
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (config["batch_size"], config["accumulate"], config["max_norm"]) == (2, 2, 10)
    assert (config["generator"]["width"], config["generator"]["depth"]) == (8, 8)
    assert config["losses"]["generator"]["pixel"]["loss"]["epsilon"] == pytest.approx(1e-6)


def test_a_gan_trains_on_made_lr_from_a_list(tmp_path, photos):
    (tmp_path / "meta.txt").write_text("astronaut.png\nchelsea.png (101,115,3)\ncoffee.png\n")
    dataset = {"train": {"meta_info": str(tmp_path / "meta.txt")}}
    options = merged(
        real_esrgan(photos, 2), datasets=dataset, train={"perceptual_opt": None, "total_iter": 2}
    )
    assert trained(tmp_path, options)[0]["critic/adversarial"] == pytest.approx(2 * math.log(2), abs=0.05)
    listed = (tmp_path / "experiment/mine.images.txt").read_text().splitlines()[:-1]
    assert listed == [str(photos / f"{name}.png") for name in ("astronaut", "chelsea", "coffee")]


@pytest.mark.parametrize(
    ("dataset", "line", "expected"),
    [
        ({"type": "RealESRGANPairedDataset"}, "big/a.png, small/a.png", ("hr/big/a.png", "lr/small/a.png")),
        ({"filename_tmpl": "{}x4"}, "a b.png (8,8,3)", ("hr/a b.png", "lr/a bx4.png")),
    ],
)
def test_a_list_of_pairs_gets_whole_paths(tmp_path, monkeypatch, dataset, line, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "meta.txt").write_text(line)
    data = converted(tmp_path, merged(edsr(), datasets={"train": dataset | {"meta_info": "meta.txt"}}))[
        "data"
    ]
    assert data["hr"] == data["lr"] == str(tmp_path / "experiment/mine.images.txt")
    listed = (tmp_path / data["hr"]).read_text().splitlines()[0]
    assert listed == ", ".join(str(tmp_path / name) for name in expected)


def test_real_esrgans_degradations_are_those_of_our_preset(tmp_path):
    pipeline = converted(tmp_path, real_esrgan())["degradation"]
    preset = yaml.safe_load((ROOT / "conf/degradation/realesrgan.yaml").read_text())["stages"]
    assert pipeline["sharpen"]
    assert list(pipeline["stages"]) == list(preset)
    defaults = {"cutoff": [0.2, 1]}
    for name, stage in preset.items():
        stage |= {"kinds": {"gaussian": 0.5, "poisson": 0.5}} if name.startswith("noise") else {}
        assert stage.items() <= (defaults | pipeline["stages"][name]).items(), name


def test_the_last_jpeg_keeps_its_probability(tmp_path):
    stages = converted(tmp_path, merged(real_esrgan(), jpeg_prob2=0.6))["degradation"]["stages"]
    before, after = stages["jpeg2"]["probability"], stages["jpeg3"]["probability"]
    assert (before, (1 - before) * after) == pytest.approx((0.3, 0.3))


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"novelty": {"inner": 1}}, "novelty.inner"),
        ({"model_type": "VideoGANModel"}, "model_type"),
        ({"network_g": {"type": "Mine"}}, "network_g"),
        ({"network_g": {"num_heads": 3}}, "network_g.num_heads"),
        ({"network_d": {"type": "dunet"}}, "network_d"),
        ({"path": {"resume_state": "5000.state"}}, "path.resume_state"),
        ({"datasets": {"train": {"io_backend": {"type": "lmdb"}}}}, "datasets.train.io_backend.type"),
        ({"datasets": {"train": {"meta_info_file": "absent.txt"}}}, "datasets.train.meta_info_file"),
        ({"datasets": {"train": {"use_hflip": False}}}, "datasets.train.use_rot"),
        ({"train": {"net_d_iters": 5}}, "train.net_d_iters"),
        ({"train": {"warmup_iter": 3}}, "train.warmup_iter"),
        ({"train": {"optim_g": {"type": "Adan"}}}, "train.optim_g"),
        ({"train": {"scheduler": {"restarts": [9]}}}, "train.scheduler.restarts"),
        ({"train": {"gan_opt": {"real_label_val": 0.9}}}, "train.gan_opt.real_label_val"),
        ({"train": {"pixel_opt": {"reduction": "sum"}}}, "train.pixel_opt.reduction"),
        ({"train": {"losses": [{"type": "fliploss", "loss_weight": 1}]}}, "train.losses[0]"),
    ],
)
def test_what_is_not_carried_over_is_named(tmp_path, changes, key):
    outcome = convert(tmp_path, merged(esrgan(), **changes))
    assert outcome.status == 1
    assert f"Not carried over:\n  {key}: " in outcome.out
    assert f"# Not carried over:\n#   {key}: " in written(tmp_path)


def test_an_unknown_generator_does_not_train_as_another(tmp_path):
    converted(tmp_path, merged(edsr(), network_g={"type": "Mine"}), status=1)
    assert "generator" in refusal("train", "--config-dir", tmp_path, "experiment=mine")


def test_a_loss_that_their_model_ignores_is_not_added(tmp_path):
    assert list(converted(tmp_path, merged(esrgan(), model_type="SRModel"))["losses"]) == ["generator"]
    assert "train.gan_opt" in written(tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "no option file"),
        ("- a\n", "no option file"),
        ("train: [\n", "not valid YAML at line 2"),
        ("train: {}\ntrain: {}\n", "line 2: train is there twice"),
        ("train: !!python/name:math.pi\n", "not valid YAML"),
        ("train: !!float many\n", "not valid YAML"),
        ("train: &loop [*loop]\n", "contains itself"),
        (merged(edsr(), train=None), "no `train` section"),
        (merged(edsr(), scale=5), "scale is 5"),
        (merged(edsr(), network_g="EDSR"), "network_g is 'EDSR', but must be a section"),
        (merged(edsr(), network_g={"upscale": 2}), "network_g.upscale is 2"),
        (merged(edsr(), train={"total_iter": None}), "train.total_iter is missing"),
        (merged(edsr(), train={"pixel_opt": None}), "no loss"),
        (merged(edsr(), train={"optim_g": {"lr": "fast"}}), "train.optim_g.lr is 'fast'"),
        (merged(edsr(), train={"optim_g": {"betas": [2, 0]}}), "torch refuses train.optim_g"),
        (merged(edsr(), datasets={"train": {"gt_size": 30}}), "a multiple of the scale"),
        (merged(real_esrgan(), jpeg_range=[95, 30]), "quality is [95, 30]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_file_is_refused(tmp_path, options, cause):
    outcome = convert(tmp_path, options)
    assert outcome.status == 2
    assert "theirs.yml cannot be converted." in outcome.err
    assert cause in outcome.err
    assert not (tmp_path / "experiment").exists()


@pytest.mark.parametrize("folder", ["${oc.env:HOME}", "a\\${b}", "1e3", "null", "é #: x", "C:\\photos\\"])
def test_text_stays_text(tmp_path, folder):
    config = converted(tmp_path, edsr(folder) | {"odd\nsteps: 9": 1}, status=1)
    assert (config["data"]["hr"], config["steps"]) == (folder, 4)


def test_only_an_unedited_result_is_replaced(tmp_path):
    converted(tmp_path, edsr())
    assert converted(tmp_path, merged(edsr(), manual_seed=8))["seed"] == 8
    file = tmp_path / "experiment/mine.yaml"
    for edited in (written(tmp_path) + "patience: 3\n", written(tmp_path).replace("seed: 8", "seed: 9")):
        file.write_text(edited)
        outcome = convert(tmp_path, edsr())
        assert (outcome.status, written(tmp_path)) == (2, edited)
        assert "--overwrite" in outcome.err
    assert convert(tmp_path, edsr(), "--overwrite").status == 0
    assert "seed: 3" in written(tmp_path)

    source = (tmp_path / "theirs.yml").rename(tmp_path / "theirs.yaml")
    assert "the option file itself" in refusal("convert", source, source, "--overwrite")
    assert "must end in .yaml" in refusal("convert", source, tmp_path / "mine.yml")
