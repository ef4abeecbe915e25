"""Paths on disk, in buckets and on the Hub, with reads and atomic writes."""
