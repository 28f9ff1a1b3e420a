"""Supports other systems' kinds on a cluster: reads them, writes their status, and edits them."""
