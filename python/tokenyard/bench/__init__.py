"""The benchmarks that ship with the package: `tokenyard bench`."""
