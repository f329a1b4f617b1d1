site_name: mps-transforms
site_description: TorchRL on Apple Silicon
use_directory_urls: false # So that site/index.html opens from the disk.

theme:
  name: readthedocs
  highlightjs: false # It would load from a CDN.
  navigation_depth: 2

nav:
  - Guides:
      - Getting started: index.md
      - Running with no edit: switch.md
      - Moving a script over: porting.md
      - Your own env: own-env.md
      - Recipes: recipes.md
      - Choosing a placement: placement.md
      - Workers and Ray: workers.md
      - Finding out why: diagnosis.md
      - Troubleshooting: troubleshooting.md
  - Reference:
      - API: api.md
      - What mps_ready does with a stack: stack.md
      - The ppo and play commands: ppo.md
      - Limits: limits.md
      - Performance: performance.md
      - What is tested: tested.md
      - Architecture: architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

watch: [mps_transforms]
