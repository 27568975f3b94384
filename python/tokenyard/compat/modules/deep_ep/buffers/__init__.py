"""The buffers, under the module names that DeepEP gives them."""
