site_name: polytrain
site_description: One training loop for PyTorch and TensorFlow, with the same numbers on either
site_dir: build/docs
strict: true
# The pages then open from a folder, without a server.
use_directory_urls: false

theme:
  name: readthedocs
  # That would load a script from the network. Pygments colours the code while the pages are built.
  highlightjs: false
  navigation_depth: 3

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # The source is read and not imported, so the build needs neither framework.
            allow_inspection: false
            filters: public
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: true
            show_source: false
            docstring_section_style: list

extra_css: [tables.css]

hooks: [scripts/changelog_page.py]
watch: [polytrain, polytrain_keras, polytrain_torch, polytrain_tf, CHANGELOG.md]

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/trainer.md
      - guides/loading.md
      - guides/native.md
      - guides/own-loss.md
      - guides/whole-batch.md
      - guides/translation.md
      - guides/keras.md
      - guides/models.md
      - guides/losses.md
      - guides/optimizers.md
      - guides/hooks.md
      - guides/manual-optimization.md
      - guides/checkpoints.md
      - guides/data.md
      - guides/predict.md
      - guides/export.md
      - guides/scaling.md
      - guides/sharding.md
      - guides/clusters.md
      - guides/accelerators.md
      - guides/install-gpu.md
      - guides/speed.md
      - guides/strategies.md
      - guides/migrating.md
  - recipes.md
  - families.md
  - Reference:
      - api.md
      - reference/trainer.md
      - reference/nn.md
      - reference/ops.md
      - reference/losses.md
      - reference/metrics.md
      - reference/optim.md
      - reference/schedules.md
      - reference/hooks.md
      - reference/trackers.md
      - reference/data.md
      - reference/strategies.md
      - reference/protocols.md
      - reference/families.md
      - reference/keys.md
      - reference/formats.md
  - architecture.md
  - measurements.md
  - Changelog: changelog.md
