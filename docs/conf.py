"""Sphinx settings. Every page is Markdown that GitHub also renders."""

from ssgp_bayes import __version__

project = "ssgp_bayes"
author = copyright = "The ssgp_bayes developers"
release = __version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_enable_extensions = ["dollarmath"]
# GitHub strips backslashes between `$$` delimiters, so display formulas use `math` fences.
myst_fence_as_directive = ["math"]
myst_heading_anchors = 3

napoleon_numpy_docstring = False
autodoc_member_order = "bysource"
# Docstrings give the shapes and units. Most annotations are `Any`, which is uninformative.
autodoc_typehints = "none"

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = ["static"]
html_css_files = ["manual.css"]
html_show_copyright = False
