"""Storage formats. Each implements `base.Format` and has an entry in `registry.FORMATS`."""
