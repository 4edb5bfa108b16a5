"""The experiments of the five papers. Each module has `run(setup)`, which returns a `Study`."""
