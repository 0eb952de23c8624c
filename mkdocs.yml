site_name: veles-lite
site_dir: build/manual
use_directory_urls: false
theme:
  font: false
  features: [navigation.sections, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          # An installed copy, since the package's folders lie apart in a checkout.
          paths: [build/site]
          options:
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_source: false
            members_order: alphabetical
            docstring_options: {warnings: false}
            extensions: [tools/public_members.py]
nav:
  - index.md
  - tutorial.md
  - Guides:
      - train.md
      - data.md
      - training.md
      - snapshots.md
      - serving.md
      - watching.md
      - pretrained.md
      - onnx.md
      - pytorch.md
      - precision.md
      - scaling.md
      - own-layers.md
      - functions.md
      - pipelines.md
      - algebra.md
      - debugging.md
      - writing-a-unit.md
      - checking.md
      - other-frameworks.md
  - Concepts:
      - workflows.md
      - units.md
      - devices.md
      - performance.md
  - Reference:
      - commands.md
      - reference/units.md
      - reference/ops.md
      - reference/engine.md
      - reference/testing.md
      - reference/estimators.md
  - Contributing:
      - contributing.md
      - architecture.md
