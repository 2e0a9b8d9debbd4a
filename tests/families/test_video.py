"""Clips, the readers of videos, and the cache of decoded frames."""

import numpy as np
import pytest
from PIL import Image

from polytrain import Trainer
from polytrain.data import Sample, Videos
from polytrain.data.datasets import decoding
from polytrain.data.transforms.clips import EvenClips, RandomClip
from polytrain.errors import DamagedFile, PolytrainWarning
from polytrain.families.assembly import Training
from polytrain.families.common.synthetic import write_video
from tests.support.recipes import small_recipe


def frames(count, step=20):
    return np.broadcast_to(
        (step * np.arange(count, dtype=np.uint8))[:, None, None, None], (count, 24, 32, 3)
    ).copy()


def numbers(clips):
    return (clips.mean((-3, -2, -1)) / 20).round().astype(int).tolist()


@pytest.mark.parametrize(
    ("length", "expected"), [(1, [0, 0, 0, 0]), (3, [0, 1, 2, 0]), (4, [0, 1, 2, 3]), (5, [0, 1, 2, 3])]
)
def test_video_of_any_length_gives_exactly_the_frames_asked_for(tmp_path, length, expected):
    write_video(tmp_path / "a.avi", frames(length))
    video, rng = Sample(decoding.decode(tmp_path / "a.avi", 24)), np.random.default_rng(0)
    assert len(video.image) == length and RandomClip(4, 1, 16)(video, rng).image.shape == (4, 16, 16, 3)
    assert numbers(EvenClips(4, 1, 16, 2)(video, rng).image)[0] == expected


def test_clips_for_scoring_are_spread_evenly_at_the_interval():
    assert numbers(EvenClips(2, 3, 8, 3)(Sample(frames(12)), None).image) == [[0, 3], [4, 7], [8, 11]]


def test_videos_score_is_the_mean_probability_of_its_clips(backend):
    recipe = small_recipe("video", data__synthetic=4)
    trainer, clips = (
        Trainer(recipe.network(), backend=backend),
        recipe.predictor.prepare_image(recipe.data.split("train")[0].image),
    )
    each = np.exp(trainer.predict(clips))
    np.testing.assert_allclose(
        np.exp(trainer.predict(clips[None])[0]), (each / each.sum(1, keepdims=True)).mean(0), rtol=1e-5
    )


def test_truncated_video_is_named_or_skipped_and_counted(tmp_path):
    small_recipe("video").data.write_synthetic(tmp_path, 6)
    (file := tmp_path / "videos/still/train00001.avi").write_bytes(
        file.read_bytes()[: file.stat().st_size * 3 // 4]
    )
    with pytest.raises(DamagedFile, match=r"train00001\.avi"):
        Training(small_recipe("video", data__root=str(tmp_path)))
    recipe = small_recipe("video", data__root=str(tmp_path), data__damaged="skip")
    with pytest.warns(PolytrainWarning, match="train split: 1"):
        assert (len(recipe.data.split("train")), recipe.data.skipped_files) == (5, 1)


def test_cache_spares_decoding_and_notices_a_changed_file(tmp_path, monkeypatch):
    decoded, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *given: decoded.append(1) or decode(*given))
    for length in (3, 5):
        write_video(tmp_path / "a.avi", frames(length))
        assert [
            len(decoding.FrameCache(tmp_path / "cache", 1e6).read(tmp_path / "a.avi", 24)) for _ in "ab"
        ] == [length] * 2
    assert len(decoded) == len(list(tmp_path.glob("cache/*/*"))) * 2 == 2


def test_ucf_lists_may_have_crlf_and_labels(tmp_path):
    small_recipe("video").data.write_synthetic(tmp_path, 3)
    before = Videos(tmp_path)
    (file := tmp_path / "ucfTrainTestlist/trainlist01.txt").write_bytes(
        file.read_bytes().replace(b"\n", b" 1\r\n")
    )
    assert (Videos(tmp_path).paths, Videos(tmp_path).labels) == (before.paths, [0, 1, 2])


def test_frame_folders_are_in_numeric_order_and_a_sources_clips_stay_on_one_side(tmp_path):
    for name in (
        f"{kind}/v_{kind}_g{group:02d}_c{clip:02d}" for kind in "ab" for group in range(5) for clip in range(2)
    ):
        (tmp_path / name).mkdir(parents=True)
        for number, frame in zip((9, 10), frames(2), strict=True):
            Image.fromarray(frame).save(tmp_path / name / f"{number}.png")
    train, val = ({path.name[:-4] for path in Videos(tmp_path, split).paths} for split in ("train", "val"))
    assert (len(train), len(val), train & val) == (8, 2, set()) and numbers(Videos(tmp_path)[0].image) == [0, 1]
