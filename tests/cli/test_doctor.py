from importlib.metadata import distributions

import pytest

from polytrain import backends, errors
from polytrain.cli import doctor
from polytrain.cli.collisions import library_collisions

NCCL = "nvidia/nccl/lib/libnccl.so.2"


def install(folder, name, *records, version="1"):
    (info := folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    if records:
        (info / "RECORD").write_text("".join(f"{record},1\n" for record in records))


@pytest.mark.parametrize(
    ("first", "second", "path", "way_out"),
    [
        ("nvidia-nccl-cu12", "nvidia-nccl-cu13", NCCL, backends.GPU_GUIDE),
        (
            "opencv-python",
            "opencv-python-headless",
            "cv2/cv2.abi3.so",
            "pip uninstall opencv-python opencv-python-",
        ),
    ],
)
def test_doctor_names_packages_that_overwrite_each_others_libraries(
    cli, tmp_path, monkeypatch, first, second, path, way_out
):
    install(tmp_path, first, f"{path},sha256=a")
    install(tmp_path, second, f"{path},sha256=b")
    monkeypatch.setattr(doctor, "distributions", lambda: distributions(path=[str(tmp_path)]))
    monkeypatch.setattr(backends, "adapters", dict)
    (line,) = [line for line in cli("doctor").out.splitlines() if "native libraries" in line]
    assert line.split()[0] == "no" and f"{first} and {second} each install {path}" in line and way_out in line


def test_what_overwrites_no_library_is_no_collision(tmp_path):
    install(tmp_path, "first", f"{NCCL},sha256=a", "nvidia/__init__.py,sha256=a", "same.so,sha256=a")
    install(tmp_path, "first", f"{NCCL},sha256=b", version="0")
    install(tmp_path, "second", "nvidia/__init__.py,sha256=b", "same.so,sha256=a")
    install(tmp_path, "without-a-record")
    install(tmp_path / "elsewhere", "third", f"{NCCL},sha256=c")
    assert library_collisions(distributions(path=[str(tmp_path), str(tmp_path / "elsewhere")])) == {}


def test_diagnosis_of_torch_chooses_no_gpu_and_sets_nothing(torch, monkeypatch):
    answers = {"is_available": True, "device_count": 2, "get_device_name": "V100", "is_bf16_supported": False}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    for name in ("set_device", "Stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: pytest.fail("a GPU was taken"))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    found = {finding.what: finding for finding in backends.adapters()["torch"].diagnose()}
    assert found["torch"].detail.endswith("V100") and found["device cuda"].detail == "2 GPUs"
    assert not found["precision bf16"].works and not torch.backends.cudnn.benchmark


def test_doctor_knows_mlflows_light_package(cli, monkeypatch):
    def version(package):
        if package != "mlflow-skinny":
            raise doctor.PackageNotFoundError(package)
        return "3.0"

    monkeypatch.setattr(doctor, "version", version)
    monkeypatch.setattr(doctor, "distributions", list)
    monkeypatch.setattr(backends, "adapters", dict)
    assert ["yes", "MLflow", "mlflow-skinny", "3.0"] in map(str.split, cli("doctor").out.splitlines())


@pytest.mark.parametrize("package", ["cyclopts", "pydantic"])
def test_the_command_names_the_extra_that_it_lacks(cli, monkeypatch, package):
    monkeypatch.setattr(errors, "find_spec", lambda name: None if name == package else name)
    message = cli("train", "digits", status=2).err
    assert package in message and 'pip install ".[recipes]"' in message
