"""Speed beside the fastest peers. docs/performance.md gives the method."""
