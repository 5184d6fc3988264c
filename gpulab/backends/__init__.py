"""One package for each kind of device. `runtime` finds them by name."""
