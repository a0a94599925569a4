"""Sphinx's settings. ``make docs`` builds the manual in build/docs."""

from sb3_td3x import __version__

project = "sb3-td3x"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
exclude_patterns = ["results"]
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
html_theme = "sphinx_rtd_theme"
html_show_copyright = False
html_static_path = ["_static"]
html_css_files = ["tables.css"]
