"""The web page of `paceline dashboard`, and its server."""
