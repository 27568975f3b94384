"""The two buffers, under the module names that DeepEP gives them."""
