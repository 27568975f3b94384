"""The named operators, `torch.ops.tokenyard.*`. Every public call goes through one, or straight to its kernel."""
