"""Experts whose results are exact, so that a whole layer can be checked like a round trip."""

import torch

import tokenyard as ty
from support.plain import expert_scales


class EchoExperts:
    """Each returns its rows times its expert_scales(), as relu(x) - relu(-x). So `scaled` gives a layer's result."""

    def __init__(self, ids, hidden, device):
        both = torch.cat([torch.eye(hidden), -torch.eye(hidden)])
        self.up = both.repeat(len(ids), 1, 1).to(device, torch.bfloat16)
        self.down = (expert_scales(ids)[:, None, None] * both.T).contiguous().to(device, torch.bfloat16)

    # In grad mode, a rank that cannot tell whether its peers need gradients takes the three steps one by one.
    @torch.no_grad()
    def __call__(self, exchange, batch, **options):
        return ty.moe(*batch, self.up, self.down, exchange=exchange, activation="relu", **options)
