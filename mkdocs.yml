site_name: Restride
site_description: Gets a model's weights into the form that a runtime wants, and keeps inference workers up to date with a trainer.
site_dir: build/site
# The built site also opens from a folder, with no web server.
use_directory_urls: false

nav:
  - Home: index.md
  - Installing: install.md
  - Tutorials:
      - Run a fine-tune: tutorial-tune.md
      - Port a model: tutorial-port.md
      - Shard a model: tutorial-shard.md
      - Push weights to workers: tutorial-push.md
  - Guides:
      - Converting a model: converting.md
      - Recipes: recipes.md
      - Quantizing and adapters: quantizing.md
      - Publishing and fetching: store.md
  - More on recipes:
      - Every key and rule: rules.md
      - Shipped recipes: shipped-recipes.md
      - Presets: presets.md
      - Drafting and comparing: drafting.md
  - Formats:
      - Sources and outputs: model-files.md
      - Quantized formats: quantized.md
      - GGUF: gguf.md
      - Prepared files: bundle.md
      - The store's layout: store-format.md
  - Serving:
      - Running a server: server.md
      - Deploying: deployment.md
      - Serving with vLLM: vllm.md
  - Other jobs:
      - Changing layouts: layouts.md
      - Packing: packing.md
      - Converting devices: devices.md
      - Filling a model's inputs: fillers.md
  - Reference:
      - The command line: cli.md
      - The SDK: sdk.md
      - Python API: api.md
      - The RPCs: rpc.md
      - Errors: errors.md
      - Environment variables: environment.md
      - Limits: limits.md
      - Glossary: glossary.md
  - Project:
      - When to use something else: comparison.md
      - Performance: performance.md
      - Architecture: architecture.md
      - Compatibility: compatibility.md
      - Changelog: CHANGELOG.md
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
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.integrate]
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
