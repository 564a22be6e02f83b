"""Speed against PyTorch. docs/performance.md gives the method."""
