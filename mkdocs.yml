site_name: tfrnnpolicy
site_description: Reinforcement-learning policies with memory, for TensorFlow and Keras 3
site_dir: build/site
# So that the site also works when it is opened from disk.
use_directory_urls: false

theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 3
extra_css: [site/style.css]
hooks: [docs/site/hooks.py]
exclude_docs: |
  /site/*.py
  __pycache__/
not_in_nav: /repository/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # reads the source, and so needs no TensorFlow
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 90
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            docstring_section_style: list

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - Learners: learners.md
      - Reading a run: troubleshooting.md
      - Learning from logs alone: offline.md
      - Serving: serving.md
  - Policies:
      - Policies and cores: policies.md
      - Spaces and action masks: spaces.md
      - Padding: padding.md
      - Scaling: scaling.md
      - Distributions: distributions.md
  - Training:
      - Envs: envs.md
      - Games: games.md
      - Sequences, batches and epochs: batches.md
      - Checkpoints: checkpoints.md
      - Several machines: several-machines.md
      - Logs: logs.md
      - Log formats: log-formats.md
  - Using and extending:
      - Other runtimes: runtimes.md
      - In a browser: browser.md
      - The command line: command-line.md
      - Stock Keras: keras.md
      - Extending: extending.md
      - Moving from other libraries: migrating.md
  - API reference:
      - Policies: reference/policies.md
      - Learners: reference/learners.md
      - Envs and evaluation: reference/envs.md
      - Logs: reference/logs.md
      - Serving: reference/serving.md
      - Cores, heads and distributions: reference/parts.md
      - Writing a learner: reference/toolkit.md
  - Project:
      - Results: results.md
      - Changelog: repository/CHANGELOG.md
      - Upgrading: upgrading.md
      - Architecture: architecture.md
