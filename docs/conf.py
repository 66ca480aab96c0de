"""Sphinx's settings for the manual. `make docs` builds it."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

project = html_title = "diffqr"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "py:obj"
add_module_names = False
autodoc_typehints = "none"  # the docstrings give types together with shapes
napoleon_use_param = napoleon_use_rtype = False
