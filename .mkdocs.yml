# The manual as a site: mkdocs serve -f .mkdocs.yml
site_name: fedcm-lightning
site_dir: build/site
exclude_docs: "*.py"
hooks: [docs/hooks.py]
watch: [README.md, conf]

theme:
  name: readthedocs
  highlightjs: false  # so that a page loads nothing from elsewhere

nav:  # docs/hooks.py takes it from the README's table of pages

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - attr_list
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # the anchors that GitHub makes

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_toc_entry: false
            show_source: false
            show_bases: false
            docstring_section_style: list
