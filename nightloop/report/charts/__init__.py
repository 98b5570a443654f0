"""The report's plots, as SVG whose words stay text."""
