"""`tokenyard bench layer`: `moe` from tokens to tokens, on 8 ranks and on one. Results are checked row by row."""

from tokenyard.bench import local_layer, router, sharded_layer
from tokenyard.bench.plot import draw_layer
from tokenyard.bench.ranks import SHARED_GPU
from tokenyard.bench.results import Results, benchmark


@benchmark("layer", draw_layer)
def run(results: Results) -> None:
    print(SHARED_GPU)
    sharded_layer.measure(results)
    local_layer.measure(results)
    router.measure(results)
