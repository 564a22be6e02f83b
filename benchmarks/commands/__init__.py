"""The commands on trained runs: ours, and the peers that need no PyTorch."""
