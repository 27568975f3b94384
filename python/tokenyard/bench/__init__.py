"""The benchmarks that ship with the package: `tokenyard bench`.

Each subcommand is a module with a `run`: compat, exchange, gemm, hosts, layer (cpu_layer on the CPU) and train. They
check what they time (measure.py), and judge the times against targets (results.py). A *baseline* is another library
doing the same work, and the JSON has its time under `peer_us`.
"""
