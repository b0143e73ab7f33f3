"""Body-part segmenters."""
