"""Finds the training's steps in the ranks' output, and reports them."""
