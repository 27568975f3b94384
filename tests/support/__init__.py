"""What the tests share: ranks, hosts, inputs and plain references."""
