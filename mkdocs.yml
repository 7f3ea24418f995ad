site_name: jaxtrain
use_directory_urls: false  # So that the site can be read from disk, without a server.
hooks: [scripts/docs_hooks.py]
watch: [jaxtrain]

theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from the internet. Pygments colours the code instead.

# A page that is not listed is still built, and can be linked to.
nav:
  - Home: index.md
  - Training:
      - training.md
      - watching.md
      - own-loop.md
      - nonfinite.md
      - scopes.md
      - examples.md
      - variance-reduction.md
      - ensembles.md
      - devices.md
      - exporting.md
  - Forecasting:
      - forecasting.md
      - series-data.md
      - zoo.md
      - own-parts.md
      - multivariate.md
      - pretrained.md
      - pretraining.md
  - Recognition:
      - recognition.md
      - ground-truth.md
      - pages.md
      - vgsl.md
      - own-recognizers.md
      - kraken.md
  - Experiments:
      - benchmarking.md
      - experiments.md
      - builtin-tasks.md
  - Notebooks:
      - notebooks/forecasting.md
      - notebooks/recognition.md
      - notebooks/own-network.md
      - notebooks/benchmark.md
      - notebooks/scopes.md
  - API:
      - api/jaxtrain.md
      - api/data.md
      - api/optim.md
      - api/layers.md
      - api/zoo.md
      - api/forecast.md
      - api/ocr.md
      - api/experiments.md
  - Reference:
      - reference.md
      - benchmarks.md
      - limits.md
      - formats.md
      - architecture.md
      - changelog.md

not_in_nav: /repository/

validation:
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - md_in_html
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: public
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
