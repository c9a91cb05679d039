"""Hide Triton from the processes that a test starts."""

raise ImportError("the tests have hidden Triton")
