"""A hook for MkDocs, which shows CHANGELOG.md as a page of the manual."""

from pathlib import Path

from mkdocs.structure.files import File


def on_files(files, config):
    text = Path(config.config_file_path).with_name("CHANGELOG.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "changelog.md", content=text.replace("](docs/", "](")))
