site_name: vitpe
site_description: Change a Vision Transformer's input resolution, interpolate its position embedding, and export it to timm.
site_dir: build/site
# Plain files, so that the site also opens from a folder.
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [style.css]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
nav:
  - Home: index.md
  - tutorial.md
  - concepts.md
  - Guides:
      - data.md
      - training.md
      - resolution.md
      - models.md
      - position-embeddings.md
      - python.md
  - About:
      - benchmarks.md
      - limits.md
      - contributing.md
  - Reference:
      - Commands: reference/commands.md
      - Config keys: reference/config.md
      - Python API: reference/python.md
      - File formats: reference/formats.md
