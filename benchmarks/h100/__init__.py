"""What a training step would launch and move on an H100, counted without one."""
