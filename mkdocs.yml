site_name: datamod
site_description: The data side of PyTorch training, declared in config.
use_directory_urls: false
hooks: [scripts/site_pages.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, datamod]

theme:
  name: material
  font: false  # nothing is loaded from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.top, search.highlight, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}
extra:
  generator: false
extra_css: [site.css]

# Under --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search:
      separator: '[\s\-.,=:/()`]+'  # so that batch_size is found in loader.batch_size=64
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            heading_level: 3
            members: false  # docs/api.md lists those that users need
            show_if_no_docstring: true
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: index.md
  - Start:
      - Tutorial: tutorial.md
      - How do I...?: how-to.md
      - Settings: config.md
  - Data:
      - Tables: tables.md
      - Time series: series.md
      - Images: images.md
      - Masks and boxes: masks-and-boxes.md
      - Audio: audio.md
      - Text: text.md
      - Arrays and Hugging Face: arrays.md
      - Your own dataset: own-dataset.md
      - What a sample holds: fields.md
      - Splits and filters: splits.md
      - Sampling, batching, padding: sampling.md
      - Mixtures: mixtures.md
      - Checking the data: inspect.md
  - Language models:
      - Conversations and packing: language-models.md
      - Accelerate, transformers, TRL: trainers.md
  - Training:
      - Model, loss and optimizer: training.md
      - Checkpoints and resuming: checkpoints.md
      - Testing, predicting, serving: predicting.md
      - Sweeps: sweeps.md
      - Bad steps and wrong labels: runs.md
  - Scale:
      - The cache: cache.md
      - Shards: shards.md
      - URLs and object stores: urls.md
      - Several GPUs and clusters: clusters.md
  - Your code:
      - The DataLoader: loader.md
      - In your own project: your-project.md
      - From lightning-hydra-template: lightning-hydra-template.md
      - Extending: extending.md
  - Reference:
      - Config keys: keys.md
      - Python API: api.md
      - Guarantees: guarantees.md
      - Platforms: platforms.md
      - Benchmarks: benchmarks.md
  - Project:
      - Changelog: changelog.md
      - Contributing: contributing.md
      - Architecture: architecture.md
