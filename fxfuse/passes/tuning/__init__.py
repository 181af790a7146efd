"""Times close calls on the device, for `mode="max-autotune"`."""
