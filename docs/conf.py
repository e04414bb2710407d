"""The settings of the docs' site. From the repository's root: sphinx-build -W -c docs . build/site"""

import igo_timm

project = "igo_timm"
release = igo_timm.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

# The source folder is the repository's root, so that the pages' links work both here and on GitHub.
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**.md"]
myst_heading_anchors = 3

default_role = "code"  # Docstrings put names in single backticks.
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_use_ivar = True

html_theme = "furo"
html_show_copyright = False
