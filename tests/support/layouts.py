"""One small data set, written as each labelling tool writes it."""

import json
from functools import cache

import nibabel
import numpy as np
from PIL import Image
from pycocotools import mask as coco

from polytrain.families.loading import load_recipe

HEIGHT, WIDTH, CLASSES = 40, 64, ["cat", "dog"]
SPLITS = {"train": ["a0", "a1", "a2", "a3"], "val": ["b0", "b1"], "test": ["c0", "c1"]}
EVERY = [(split, name) for split, names in SPLITS.items() for name in names]
MODALITIES = ["flair", "t1"]


def _rng(name):
    return np.random.default_rng(list(name.encode()))


def pixels(name):
    return _rng(name).integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)


def label(name):
    return int(name[1]) % 2


@cache
def polygons(name):
    """A cat on the left and a dog on the right, which overlap."""
    corners = np.array([[4, 4], [36, 8], [20, 20], [32, 32], [6, 30]])
    return [corners + np.array([24 * at, 0]) + _rng(name).integers(16, size=(5, 2)) / 4 for at in range(2)]


def boxes(name):
    return np.array([[*polygon.min(0), *polygon.max(0)] for polygon in polygons(name)])


def _encoded(polygon):
    return coco.frPyObjects([polygon.ravel().tolist()], HEIGHT, WIDTH)[0]


def mask(name):
    found = np.zeros((HEIGHT, WIDTH), np.uint8)
    for value, polygon in enumerate(polygons(name), 1):
        found[coco.decode(_encoded(polygon)) > 0] = value
    return found


def voxels(name, kind):
    return _rng(name + kind).integers(2 if kind == "seg" else 999, size=(6, 8, 10)).astype(np.int16)


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.name.endswith(".nii.gz"):
        nibabel.save(nibabel.Nifti1Image(content, np.eye(4)), path)
    elif isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")


def _images(root, pattern):
    for split, name in EVERY:
        put(root / pattern.format(split=split, name=name, label=CLASSES[label(name)]), pixels(name))


def _table(root, head, row):
    _images(root, "images/{name}.png")
    for split, names in SPLITS.items():
        put(root / f"{split}.csv", "\n".join([head, *map(row, names)]))


def class_folders(root):
    _images(root, "{split}/{label}/{name}.png")


def wrapped_class_folders(root):
    _images(root, "seg_{split}/seg_{split}/{label}/{name}.png")


def _lists(folder, line):
    for split, names in SPLITS.items():
        put(
            folder / f"{split}.txt",
            "\n".join(line.format(name=name, label=CLASSES[label(name)]) for name in names),
        )


def listed_class_folders(root):
    _images(root, "images/{label}/{name}.png")
    _lists(root / "meta", "{label}/{name}")


def class_table(root):
    _table(root, "image,label", lambda name: f"{name}.png,{CLASSES[label(name)]}")


def one_hot_table(root):
    _table(root, "image,cat,dog", lambda name: f"{name}.png,{1 - label(name)},{label(name)}")


def box_table(root, sides=1):
    def rows(name):
        return "\n".join(
            ",".join(map(str, [f"{name}.png", kind, *box]))
            for kind, box in zip(CLASSES, boxes(name) / sides, strict=True)
        )

    _table(root, "filename,class,xmin,ymin,xmax,ymax", rows)


def box_table_of_shares(root):
    box_table(root, np.array([WIDTH, HEIGHT] * 2))


def coco_polygons(root, outline=lambda polygon: [polygon.ravel().tolist()]):
    _images(root, "{split}2017/{name}.png")
    for split, names in SPLITS.items():
        images = [
            {"id": at, "file_name": f"{name}.png", "height": HEIGHT, "width": WIDTH}
            for at, name in enumerate(names)
        ]
        objects = [
            {
                "image_id": at,
                "category_id": key,
                "bbox": [*box[:2], *box[2:] - box[:2]],
                "segmentation": outline(polygon),
            }
            for at, name in enumerate(names)
            for key, polygon, box in zip((1, 2), polygons(name), boxes(name), strict=True)
        ]
        categories = [{"id": key, "name": name} for key, name in enumerate(CLASSES, 1)]
        annotations = [{"id": key, **annotation} for key, annotation in enumerate(objects, 1)]
        put(
            root / f"annotations/instances_{split}2017.json",
            {"images": images, "annotations": annotations, "categories": categories},
        )


def coco_rle(root):
    coco_polygons(
        root, lambda polygon: {**(encoded := _encoded(polygon)), "counts": encoded["counts"].decode()}
    )


def _runs(inside):
    return np.diff(np.flatnonzero(np.diff(inside.astype(int), prepend=0, append=2)), prepend=0).tolist()


def coco_runs(root):
    coco_polygons(
        root,
        lambda polygon: {"size": [HEIGHT, WIDTH], "counts": _runs(coco.decode(_encoded(polygon)).T.ravel())},
    )


def yolo_polygons(root, numbers=lambda polygon: polygon):
    _images(root, "images/{split}/{name}.png")
    for split, name in EVERY:
        shares = [(numbers(polygon) / [WIDTH, HEIGHT]).ravel() for polygon in polygons(name)]
        put(
            root / f"labels/{split}/{name}.txt",
            "\n".join(f"{at} " + " ".join(f"{share:.6f}" for share in row) for at, row in enumerate(shares)),
        )
    put(root / "data.yaml", "".join(f"{split}: images/{split}\n" for split in SPLITS) + f"names: {CLASSES}\n")


def yolo_boxes(root):
    yolo_polygons(root, lambda polygon: np.array([(polygon.min(0) + polygon.max(0)) / 2, np.ptp(polygon, 0)]))


def darknet(root):
    yolo_boxes(root)
    (folder := root / "data/obj_train_data").mkdir(parents=True)
    for path in [*root.glob("images/*/*"), *root.glob("labels/*/*")]:
        path.rename(folder / path.name)
    (root / "data.yaml").rename(root / "data/obj.names").write_text("\n".join(CLASSES))
    _lists(root / "data", "data/obj_train_data/{name}.png")


def labelme_polygons(root, kind="polygon", points=polygons):
    _images(root, "{split}/{name}.png")
    for split, name in EVERY:
        shapes = [
            {
                "label": class_name,
                "shape_type": kind,
                "points": corners.reshape(-1, 2).tolist(),
                "group_id": None,
            }
            for class_name, corners in zip(CLASSES, points(name), strict=True)
        ]
        sides = {"imageHeight": HEIGHT, "imageWidth": WIDTH}
        put(
            root / split / f"{name}.json",
            {"shapes": shapes, "imagePath": f"..\\old\\{name}.png", "imageData": None, **sides},
        )


def labelme_boxes(root):
    labelme_polygons(root, "rectangle", boxes)


def _cvat(root, shape):
    _images(root, "images/{split}/{name}.png")
    labels = "".join(f"<label><name>{name}</name></label>" for name in CLASSES)
    images = "".join(
        f'<image name="{name}.png" subset="{split}" width="{WIDTH}" height="{HEIGHT}">'
        f"{shape(name, 0)}{shape(name, 1)}</image>"
        for split, name in EVERY
    )
    put(
        root / "annotations.xml",
        f"<annotations><meta><project><labels>{labels}</labels></project></meta>{images}</annotations>",
    )


def cvat_polygons(root):
    _cvat(
        root,
        lambda name, at: (
            f'<polygon label="{CLASSES[at]}" points="{";".join(f"{x},{y}" for x, y in polygons(name)[at])}"/>'
        ),
    )


def cvat_masks(root):
    def shape(name, at):
        runs = ", ".join(map(str, _runs(coco.decode(_encoded(polygons(name)[at]))[2:, 3:].ravel())))
        return f'<mask label="{CLASSES[at]}" rle="{runs}" left="3" top="2" width="{WIDTH - 3}" height="{HEIGHT - 2}"/>'

    _cvat(root, shape)


def cvat_boxes(root):
    _cvat(
        root,
        lambda name, at: '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(
            CLASSES[at], *boxes(name)[at]
        ),
    )


def voc_boxes(root):
    _images(root, "JPEGImages/{name}.png")
    form = "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
    for _, name in EVERY:
        objects = "".join(form.format(kind, *box) for kind, box in zip(CLASSES, boxes(name), strict=True))
        put(
            root / f"Annotations/{name}.xml",
            f"<annotation><filename>{name}.png</filename>{objects}</annotation>",
        )
    for split, names in SPLITS.items():
        put(root / f"ImageSets/Main/{split}.txt", "\n".join(names))


def mask_folders(root, image="{split}/images/{name}.png", labels="{split}/masks/{name}.png", values=(0, 1, 2)):
    _images(root, image)
    for split, name in EVERY:
        put(root / labels.format(split=split, name=name), np.uint8(values)[mask(name)])


def voc_masks(root):
    mask_folders(root, "JPEGImages/{name}.png", "SegmentationClass/{name}.png")
    put(root / "class_names.txt", "\n".join(["background", *CLASSES]))
    for split, names in SPLITS.items():
        put(root / f"ImageSets/Segmentation/{split}.txt", "\n".join(names))


def ade20k_masks(root):
    mask_folders(root, "images/{split}/{name}.png", "annotations/{split}/{name}.png")
    for folder in "images", "annotations":
        for old, new in ("train", "training"), ("val", "validation"), ("test", "testing"):
            (root / folder / old).rename(root / folder / new)


def cityscapes(root):
    image, labels = "leftImg8bit/{split}/ulm/{name}_leftImg8bit.png", "gtFine/{split}/ulm/{name}_gtFine_"
    for kind, values in {"labelIds": (7, 8, 11), "instanceIds": (9, 9, 9), "color": (1, 1, 1)}.items():
        mask_folders(root, image, f"{labels}{kind}.png", values)


def patient_folders(root):
    for split, name in EVERY:
        for kind in *MODALITIES, "seg":
            put(root / split / name / f"{name}_{kind}.nii.gz", voxels(name, kind))


def nnunet(root):
    for split, name in EVERY:
        ending = "Ts" if split == "test" else "Tr"
        put(root / f"labels{ending}/{name}.nii.gz", voxels(name, "seg"))
        for at, kind in enumerate(MODALITIES):
            put(root / f"images{ending}/{name}_{at:04d}.nii.gz", voxels(name, kind))
    put(
        root / "dataset.json",
        {"labels": {"background": 0, "1": 1}, "channel_names": dict(enumerate(MODALITIES))},
    )
    put(root / "splits_final.json", [{"train": SPLITS["train"], "val": SPLITS["val"]}])


_OUTLINED = [coco_polygons, yolo_polygons, labelme_polygons, cvat_polygons]
LAYOUTS = {
    "classification": [class_folders, wrapped_class_folders, listed_class_folders, class_table, one_hot_table],
    "detection": [
        *_OUTLINED,
        voc_boxes,
        yolo_boxes,
        labelme_boxes,
        cvat_boxes,
        box_table,
        box_table_of_shares,
        darknet,
    ],
    "segmentation": [
        *_OUTLINED,
        coco_rle,
        coco_runs,
        cvat_masks,
        mask_folders,
        voc_masks,
        ade20k_masks,
        cityscapes,
    ],
    "volume": [patient_folders, nnunet],
}
EACH = {
    f"{recipe}-{write.__name__}": (recipe, write) for recipe, writers in LAYOUTS.items() for write in writers
}


def _described(image, *labels):
    return image.round(3).tobytes(), *(np.round(part, 2).astype(float).tobytes() for part in labels)


def expected(recipe):
    def sample(name):
        if recipe == "volume":
            image = np.stack([voxels(name, kind) for kind in MODALITIES], -1)
            return _described(image.argsort(axis=0, kind="stable"), voxels(name, "seg"))
        labels = {
            "classification": [label(name)],
            "detection": [boxes(name), [0, 1]],
            "segmentation": [mask(name)],
        }
        return _described(pixels(name), *labels[recipe])

    return {split: sorted(map(sample, names)) for split, names in SPLITS.items()}


def found(recipe, root, **data):
    """Each split's samples, as `expected` describes them. A volume is standardised, which keeps its values' order."""
    opened = load_recipe(recipe, {"data": {"root": str(root), **data}})

    def describe(sample):
        labels = [
            part for part in (sample.label, sample.boxes, sample.box_labels, sample.mask) if part is not None
        ]
        return _described(
            sample.image.argsort(axis=0, kind="stable") if recipe == "volume" else sample.image,
            *labels,
        )

    return {
        split: sorted(describe(opened.data.split(split)[at]) for at in range(len(opened.data.split(split))))
        for split in SPLITS
    }
