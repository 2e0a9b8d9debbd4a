"""From a network's outputs to results, pictures and files."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np

from polytrain.data import Loader
from polytrain.data.datasets import decoding
from polytrain.data.io.images import read_image
from polytrain.data.listing.folders import find_files
from polytrain.data.samples import Sample, SampleSet
from polytrain.data.transforms.images import GREY
from polytrain.errors import PolytrainError
from polytrain.families.common import drawing, results
from polytrain.families.common.config import Config
from polytrain.families.common.data import RecipeData, unaugmented
from polytrain.families.common.end_to_end import ImagePipeline
from polytrain.families.common.results import Prediction
from polytrain.utils import tree
from polytrain.utils.csv_rows import csv_text
from polytrain.utils.tree import Tree

T = TypeVar("T")
Predict = Callable[[Tree], Tree]
"""A Trainer's `predict`."""
Predictions = Iterator[tuple[Tree, Prediction]]
"""Each input as it was read, with its prediction."""

_MOST_PIXELS_AT_ONCE = 2**22
_USUAL_SIZE = 480, 640
_RESIZING = (
    "Sides are rounded. OpenCV's INTER_AREA is used if a side shrinks to less than half, and else INTER_LINEAR."
)
_RULES = {
    "LimitAspect": "Crop the centre, so that no side is over `ratio` times the other.",
    "Resize": f"Resize to `size`. {_RESIZING}",
    "ResizeShorterSide": f"Resize so that the shorter side is `size`. {_RESIZING}",
    "FitInside": f"Resize by the largest factor that fits `size` (height, width), or with `stretch` to it. {_RESIZING}",
    "CenterCrop": "Crop `size` from the offset (side - size) // 2.",
    "PadTo": "Pad the bottom and the right with `fill`, up to `size` (height, width).",
    "PadToMultiple": "Pad the bottom and the right with `fill`, up to a multiple of `multiple`. Crop the output back.",
}


class Mistake(NamedTuple):
    """How wrong a network was on one sample."""

    error: float
    """Larger is worse."""
    remark: str
    truth: np.ndarray | None = None
    """Labels, each with its prediction in `predicted`. The label -1 stands for no object."""
    predicted: np.ndarray | None = None


@dataclass
class Predictor:
    """Uses a trained network. By default its inputs are images, or the frames of videos."""

    config: Config
    data: RecipeData

    unstable_outputs: ClassVar[tuple[str, ...]] = ()
    """The network's outputs that rounding may tip, and that the check of an export therefore leaves out."""

    # What a family defines.

    def draw(self, image: np.ndarray, targets: Tree, outputs: Tree | None = None) -> np.ndarray:
        """A picture of one sample, with what the network made of it if that is given."""
        raise NotImplementedError

    def mistake(self, targets: Tree, outputs: Tree) -> Mistake:
        raise NotImplementedError

    def predict_images(self, predict: Predict, images: Sequence[np.ndarray]) -> list[Prediction]:
        """The final results for images of any sizes."""
        raise NotImplementedError

    def write(self, found: Predictions, paths: Sequence[Path], out: Path) -> list[str]:
        """Write what `predict_files` gives into `out`, and give a line to show for each input."""
        raise NotImplementedError

    def pipeline(self) -> ImagePipeline:
        """What an end-to-end export holds round the network."""
        raise PolytrainError(
            "This recipe has no end-to-end export, as only the image recipes do. Leave that out."
        )

    # What families share.

    def find_inputs(self, folder: Path) -> list[Path]:
        videos = find_files(folder, decoding.VIDEO_SUFFIXES, with_copies=True)
        return find_files(folder, with_copies=True) + videos

    def predict_files(self, predict: Predict, paths: Sequence[Path]) -> Predictions:
        if self.data.bands is not None and (video := next(filter(results.is_video, paths), None)):
            raise PolytrainError(
                f"{video} is a video in RGB, and the run was trained on other bands. Give images like those."
            )
        self.data.kept_split.require_visible(paths)
        images = _images_in(paths, self.data.bands or read_image)
        for batch in batches(images, lambda entry: entry[0], self.config.batch_size):
            found = self.predict_images(predict, [image for image, _, _ in batch])
            for (image, path, frame), prediction in zip(batch, found, strict=True):
                yield image, replace(prediction, file=path, frame=frame)

    def outputs(self, predict: Predict, samples: SampleSet) -> Iterator[tuple[np.ndarray, Tree, Tree]]:
        """Each sample's input and targets, and what the network makes of it."""
        pairs, windows = unaugmented(self.data, samples), self.data.windows
        for batch in batches(map(pairs.__getitem__, range(len(pairs))), lambda pair: pair[0], 64):
            outputs = predict(Loader(batch, batch_size=1 if windows else 16, windows=windows, batched=False))
            rows = outputs if isinstance(outputs, list) else tree.split_rows(outputs)
            yield from ((*pair, row) for pair, row in zip(batch, rows, strict=True))

    def prepare_image(self, image: np.ndarray) -> np.ndarray:
        """An image, or a video's frames, as evaluation would give it to the network."""
        sample = Sample(image, is_standardised=self.data.bands is not None)
        return self.data.transform(False)(sample, np.random.default_rng(0)).image

    def prepare_batch(self, images: Iterable[np.ndarray]) -> np.ndarray:
        return np.stack(list(map(self.prepare_image, images)))

    def example(self, size: Sequence[int] | None) -> np.ndarray:
        """One input of an exported network. `size` counts where the network takes any."""
        if size is None and self.config.data.root is not None and Path(self.config.data.root).exists():
            # An export needs no data, so nothing that has become of it stops one.
            with suppress(PolytrainError, IndexError):
                size = self.data.split("val")[0].image.shape[:2]
        bands, dtype = (3, "uint8") if self.data.bands is None else (len(self.data.bands.mean), "float32")
        return self.prepare_image(np.zeros((*(size or _USUAL_SIZE), bands), dtype))

    def preprocessing(self) -> dict[str, object]:
        """What a file needs before an exported network sees it, which normalises by itself."""
        transform = self.data.transform(False)
        steps = [
            {"name": getattr(step, "__name__", type(step).__name__), **getattr(step, "__dict__", {})}
            for step in getattr(transform, "transforms", [transform])
        ]
        facts: dict[str, object] = {"pixels": "RGB from 0 to 255, upright, channels last", "fill": list(GREY)}
        if (bands := self.data.bands) is not None:
            facts["pixels"] = "float32, upright, bands last: (value - mean) / std, and 0 for a missing value"
            facts |= {"mean": list(bands.mean), "std": list(bands.std), "fill": [0] * len(bands.mean)}
        rules = {step["name"]: _RULES[step["name"]] for step in steps if step["name"] in _RULES}
        return facts | {"steps": steps, "rules": rules}


class ClassPredictor(Predictor):
    """For a network that gives a logit for each class."""

    def top_classes(self, logits: np.ndarray) -> Prediction:
        return self.ranked(np.exp(logits - np.logaddexp.reduce(logits)), 1)

    def ranked(self, chances: np.ndarray, count: int) -> Prediction:
        labels = np.argsort(-chances, kind="stable")[:count]
        names = [self.data.classes[label] for label in labels]
        return Prediction(labels=labels, names=names, scores=chances[labels], probabilities=chances)

    def captions(self, targets: Tree, outputs: Tree | None) -> list[str]:
        """`targets` are a label, or a flag for each class."""
        labels = np.flatnonzero(targets) if np.ndim(targets) else [targets]
        truth = f"true: {', '.join(self.data.classes[label] for label in labels)}"
        return [truth] if outputs is None else [truth, f"predicted: {_caption(self.top_classes(outputs))}"]

    def draw(self, image: np.ndarray, targets: Tree, outputs: Tree | None = None) -> np.ndarray:
        return drawing.captioned(drawing.fitted(image), *self.captions(targets, outputs))

    def mistake(self, targets: Tree, outputs: Tree) -> Mistake:
        surprise = float(np.logaddexp.reduce(outputs) - outputs[targets])
        remark = f"{np.exp(-surprise):.0%} for the true class"
        return Mistake(surprise, remark, np.array([targets]), np.array([outputs.argmax()]))

    def predict_images(self, predict: Predict, images: Sequence[np.ndarray]) -> list[Prediction]:
        return list(map(self.top_classes, predict(self.prepare_batch(images))))

    def write(self, found: Predictions, paths: Sequence[Path], out: Path) -> list[str]:
        """`predictions.csv`, and for a video's frames a table and a video of their own."""
        results.require_replaceable(out, results.CLASSES)
        main, videos = out / results.CLASSES, list(filter(results.is_video, paths))
        tables: dict[Path, list[tuple[str, ...]]] = defaultdict(list, {main: []})
        lines = {}
        with results.PictureWriter(videos, out, "classes", ["-frames.csv"]) as pictures:
            for image, prediction in found:
                file, key = main, str(prediction.file)
                if prediction.frame is not None:
                    file, key = out / f"{pictures.stems[prediction.file]}-frames.csv", str(prediction.frame)
                    pictures.save(prediction, drawing.captioned(image, _caption(prediction)))
                    lines[file] = f"{prediction.file}  {file}"
                pairs = zip(prediction.names, prediction.scores, strict=True)
                tables[file] += [(key, name, f"{chance:.4f}") for name, chance in pairs] or [(key, "", "")]
        for file, rows in tables.items():
            headings = "file" if file == main else "frame", "class", "probability"
            file.write_bytes(csv_text([headings, *rows]).encode())
        return [*map("  ".join, tables[main]), *lines.values()]


class MaskPredictor(Predictor):
    """For a network that gives a logit for each pixel and class."""

    def mistake(self, targets: Tree, outputs: Tree) -> Mistake:
        return mask_mistake(targets, outputs.argmax(-1), self.data.ignore_index)

    def write(self, found: Predictions, paths: Sequence[Path], out: Path) -> list[str]:
        """Each mask, and an overlay."""
        lines = {}
        with results.PictureWriter(paths, out, "overlay", [".png"]) as pictures:
            for image, prediction in found:
                file, frame, mask = prediction.file, prediction.frame, np.asarray(prediction.mask)
                name = pictures.stems[file] + ("" if frame is None else f"-frame-{frame:06d}") + ".png"
                if frame is not None and (out / name).exists():
                    results.require_replaceable(out, name)
                results.save_mask(out / name, mask)
                overlay = pictures.save(prediction, drawing.tinted(image, mask))
                lines[file] = f"{file}  {out / name if frame is None else overlay}"
        return list(lines.values())


def mask_mistake(truth: np.ndarray, predicted: np.ndarray, ignore_index: int | None) -> Mistake:
    truth, predicted = (mask[truth != ignore_index].astype(np.int64) for mask in (truth, predicted))
    both = np.bincount(np.concatenate([truth, predicted]))
    hits, seen = np.bincount(truth[truth == predicted], minlength=len(both)), both > 0
    iou = float(np.mean(hits[seen] / (both - hits)[seen])) if seen.any() else 1.0
    return Mistake(1 - iou, f"mean IoU {iou:.2f}", truth, predicted)


def batches(entries: Iterable[T], image_of: Callable[[T], np.ndarray], most: int) -> Iterator[list[T]]:
    """Of at most `most` entries, and of fewer where the images are large."""
    batch, pixels = [], 0
    for entry in entries:
        batch.append(entry)
        pixels += image_of(entry)[..., 0].size
        if len(batch) == most or 2 * pixels > _MOST_PIXELS_AT_ONCE:
            yield batch
            batch, pixels = [], 0
    if batch:
        yield batch


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def _images_in(
    paths: Sequence[Path], read: Callable[[Path], np.ndarray]
) -> Iterator[tuple[np.ndarray, Path, int | None]]:
    for path in paths:
        if results.is_video(path):
            for number, frame in enumerate(decoding.frames_of(path)):
                yield np.ascontiguousarray(frame), path, number
        else:
            yield read(path), path, None


def _caption(prediction: Prediction) -> str:
    pairs = zip(prediction.names, prediction.scores, strict=True)
    return ", ".join(f"{name} {chance:.0%}" for name, chance in pairs)
