"""Whatever a file holds, a parser gives a result or an error that names the file."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polytrain import PolytrainError
from polytrain.data import BoxedImages, ListedImages, MaskedImages, Volumes
from polytrain.data.io import documents
from tests.data.datasets.test_layouts import COLOURS, MASK, VOC_XML, picture
from tests.support.recipes import small_recipe

COCO = {
    "images": [{"id": 1, "file_name": "a.jpg", "width": 16, "height": 8}],
    "categories": [{"id": 3, "name": "x"}],
}
COCO["annotations"] = [{"image_id": 1, "category_id": 3, "bbox": [1, 1, 4, 4], "iscrowd": 0, "area": 16}]
FILES = {
    "instances.json": (json.dumps(COCO), BoxedImages),
    "a.xml": (VOC_XML.format("cat"), BoxedImages),
    "a.txt": ("0 0.5 0.5 0.25 0.25\n1 .1 .1 .9 .1 .5 .9\n", BoxedImages),
    "data.yaml": ("names:\n  0: cat\n  1: dog\n", BoxedImages),
    "boxes.csv": ("file,class,xmin,ymin,xmax,ymax,split\na.jpg,cat,1,1,5,5,train\n", BoxedImages),
    "labels.csv": ('image,label\n"a.jpg",cat\n', ListedImages),
    "labelmap.txt": ("a:0,0,0::\nb:200,10,10::\nc:10,200,10::\n", MaskedImages),
    "_classes.csv": ("Pixel Value, Class\n0, a\n1, b\n2, c\n", MaskedImages),
    "a.tfrecords": (None, Volumes),
}
PIECES = st.sampled_from(
    [
        b"",
        b"-1",
        b"1e999",
        b"NaN",
        b"null",
        b"[]",
        b"{}",
        b'"',
        b",",
        b"\n",
        b"\xff",
        b"9" * 30,
        b"true",
        b"<a>",
        b"\0",
    ]
)
EDITS = st.lists(
    st.tuples(st.integers(0, 10**6), st.integers(0, 6), PIECES | st.binary(max_size=3)), max_size=3
)


@pytest.mark.filterwarnings("ignore:Boxes of zero size")
@pytest.mark.parametrize("name", FILES)
def test_edited_file_is_read_or_refused_by_name(tmp_path, name):
    clean, reader = FILES[name]
    root = tmp_path / "data"
    picture(root / "a.jpg")
    if reader is MaskedImages:
        picture(root / "a_mask.png", COLOURS[MASK] if name == "labelmap.txt" else MASK)
    if name == "data.yaml":
        (root / "a.txt").write_text(FILES["a.txt"][0])
    if clean is None:
        small_recipe("volume").data.write_synthetic(tmp_path, 1, records=True)

    @settings(max_examples=80)
    @given(EDITS)
    def check(edits):
        content = (tmp_path / "train_3d/000.tfrecords").read_bytes() if clean is None else clean.encode()
        for at, length, piece in edits:
            at %= len(content) + 1
            content = content[:at] + piece + content[at + length :]
        (root / name).write_bytes(content)
        try:
            samples = reader(root, val_share=0)
            read = [samples[index] for index in range(len(samples))]
            assert edits or len(read) == 1
        except PolytrainError as error:
            assert edits and str(root) in str(error)

    check()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xml", '<!DOCTYPE a [<!ENTITY x "y">]><annotation>&x;</annotation>', "never expanded"),
        ("a.xml", "<a>" * 10**5, "nests over 32"),
        ("a.xml", " " * (documents.MOST_XML_BYTES + 1), "the limit for an XML file"),
        ("instances.json", "[" * 10**5, "nests"),
    ],
    ids=["entity", "deep XML", "large XML", "deep JSON"],
)
def test_input_past_a_limit_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(PolytrainError, match=message):
        BoxedImages(tmp_path)
