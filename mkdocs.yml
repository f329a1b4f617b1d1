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
      - The tutorial: tutorial.md
      - Running with no edit: switch.md
      - Your own env: own-env.md
      - DQN from pixels: pixels.md
      - Off-policy learning: off-policy.md
      - Atari: atari.md
      - A curriculum: curriculum.md
      - A recurrent policy: recurrent.md
      - Evaluating and exporting: evaluating.md
      - Many envs: many-envs.md
      - Finding out why: diagnosis.md
      - Troubleshooting: troubleshooting.md
  - Reference:
      - API: api.md
      - The ppo and play commands: ppo.md
      - Envs and their transforms: stack.md
      - The collector: collector.md
      - Batches and workers: workers.md
      - Replay buffers: buffers.md
      - Checkpoints: checkpoints.md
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
