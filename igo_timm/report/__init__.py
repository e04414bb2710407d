"""Tables and figures from plain rows. Only `_figures` loads matplotlib."""
