"""The LLC along a training run: in the loop, inside `jit`, or from checkpoints."""
