"""`Exchange.rebalance` and `Exchange.sum_replicas`: keeping the experts' weights in agreement with the placement.

A new placement makes every weight that is not moved silently wrong, and so does a replica that is updated from its own
part of the gradient. So calls record which weights they use (tracking.py) and which gradients still have to be summed
(replicas.py). A rebalance (rebalance.py) sends all of them between the ranks (transfers.py), and then switches.

Nothing is imported here, because the operators import `tracking` and `rebalance` imports the operators.
"""
