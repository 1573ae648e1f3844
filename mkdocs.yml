site_name: offline-rl
site_description: Turn recorded decisions into a policy that people can trust.
strict: true
# So that the built site can also be read from a disk. Only its search needs a web server.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # The theme's own fonts would come from a CDN.
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # GitHub's rule for anchors, so that a link to a heading works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search:
      # Splits names such as training.batch_size and orl.train into words.
      separator: '[\s\-._/,:=()]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          # docs/python_reference.py relies on `members` and `merge_init_into_class` having these defaults.
          options:
            members: false
            merge_init_into_class: true
            show_if_no_docstring: true
            docstring_style: null
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
            show_labels: false
            show_attribute_values: false
            separate_signature: true
            show_signature_annotations: true
            line_length: 76

nav:
  - Start here:
      - Overview: index.md
      - Installation: install.md
      - Tutorial: tutorial.md
      - Coming from RLlib, d3rlpy or Minari: coming-from.md
  - Guides:
      - Whole jobs:
          - A plant's log to a nightly promotion: guide-plant.md
          - A marketing log to a served policy: guide-marketing.md
          - Robot demonstrations to ONNX: guide-robot.md
      - Data:
          - Importing data: importing.md
          - Tables and running logs: tables.md
          - Robot data: robot-data.md
          - Checking, curating and exporting: curating.md
      - Training:
          - Training jobs: jobs.md
          - Automatic algorithm choice: auto.md
          - Algorithms: algorithms.md
          - Learning from demonstrations: robot-policies.md
          - Connectors: connectors.md
          - Spaces and memory: memory.md
          - Multi-agent data: multi-agent.md
          - Tracking runs: runs.md
      - Evaluation:
          - Off-policy evaluation: estimates.md
          - Rollouts and callbacks: evaluation.md
          - Comparing two policies: comparing.md
          - Reports and sweeps: reports.md
      - Production:
          - Deploying a policy: deployment.md
          - The web interface: pages.md
          - The REST service: service.md
          - GPUs and clusters: scaling.md
          - Object storage: object-storage.md
  - Reference:
      - Python reference: python.md
      - Feature combinations: combinations.md
      - Stored formats: format.md
      - Results: results.md
      - Performance: performance.md
      - Architecture: architecture.md
