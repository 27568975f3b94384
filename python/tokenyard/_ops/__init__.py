"""The operators, `torch.ops.tokenyard.*`. docs/internals/python.md follows a call through them."""
