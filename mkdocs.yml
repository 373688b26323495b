site_name: Restride
site_description: Gets a model's weights into the form that a runtime wants, and keeps inference workers up to date with a trainer.
site_dir: build/site
# The built site also opens from a folder, with no web server.
use_directory_urls: false

nav:
  - Home: index.md
  - Tutorials:
      - Installing: install.md
      - From a fine-tune to a model that runs: tutorial-tune.md
      - Port a model: tutorial-port.md
      - Shard a model for serving: tutorial-shard.md
      - Push weights to workers: tutorial-push.md
  - Tasks:
      - Converting a model: converting.md
      - Shipped recipes: shipped-recipes.md
      - Replacing a script: drafting.md
      - Comparing two models: comparing.md
      - Preparing a model: prepare.md
      - Quantizing: quantizing.md
      - Arithmetic and adapters: arithmetic.md
      - Publishing and fetching: store.md
      - Serving with vLLM: vllm.md
      - Changing layouts: layouts.md
      - Packing: packing.md
      - Converting devices: devices.md
      - Filling a model's inputs: fillers.md
      - Running a server: server.md
      - Deploying: deployment.md
  - Reference:
      - Glossary: glossary.md
      - The SDK: sdk.md
      - Python API: api.md
      - The command line: cli.md
      - Recipes: recipes.md
      - Presets: presets.md
      - Moving quantized layers: quantized.md
      - Model files: model-files.md
      - Checkpoints of many ranks: checkpoints.md
      - GGUF: gguf.md
      - Model folders: model-folders.md
      - The prepared file format: bundle.md
      - The store's layout: store-format.md
      - The RPCs: rpc.md
      - The store's RPCs: store-rpc.md
      - Limits: limits.md
      - Performance: performance.md
      - Compatibility: compatibility.md
      - Changelog: CHANGELOG.md
  - Design:
      - When to use something else: comparison.md
      - Architecture: architecture.md
      - The executor: executor.md
      - Role inference: roles.md
      - How the fillers work: filler-design.md
      - Contributing: CONTRIBUTING.md

# `make docs` fails on a warning.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

extra_css: [site.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

hooks: [scripts/site_pages.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, client/restride]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [client]
          options:
            extensions: [scripts/site_methods.py]
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
