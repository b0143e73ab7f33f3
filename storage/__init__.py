"""Everything on disk: videos, data sets, tables and cues."""
