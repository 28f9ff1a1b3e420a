"""The objects of an installation, as templates for `paceline install` and for Helm."""
