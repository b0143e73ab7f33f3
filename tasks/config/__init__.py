"""Settings, presets and cache invalidation."""
